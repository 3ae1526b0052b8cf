// Channels-last convolutions as products of the filters with a matrix of patches, which has a row
// for each pixel of the output. It is made for a few images at a time.

template <typename T>
struct Convolution {
  struct Axis {
    int64_t in, out, taps, stride, padding, dilation;
  };
  int64_t threads, batch, images_at_once, channels, filters;
  Axis down, across;
  T *patches;  // Null where the input is its own matrix of patches.
  T *x, *w, *bias, *y, *x_grad, *w_grad;  // In the backward pass, `bias` and `y` are gradients.

  int64_t depth() const { return down.taps * across.taps * channels; }
  int64_t in_size() const { return down.in * across.in * channels; }
  int64_t pixels() const { return down.out * across.out; }

  Matrix<T> gather(int64_t first, int64_t images) const {
    if (!patches) return {x + first * in_size(), channels, 1};
    for_each_part(images * down.out, threads, [&](int64_t line) {
      const T* image = x + (first + line / down.out) * in_size();
      T* to = patches + line * across.out * depth();
      for (int64_t column = 0; column < across.out; column++) {
        for (int64_t u = 0; u < down.taps; u++) {
          const int64_t i = line % down.out * down.stride - down.padding + u * down.dilation;
          for (int64_t v = 0; v < across.taps; v++, to += channels) {
            const int64_t j = column * across.stride - across.padding + v * across.dilation;
            const bool is_inside = i >= 0 && i < down.in && j >= 0 && j < across.in;
            add(to, nullptr, is_inside ? image + (i * across.in + j) * channels : nullptr);
          }
        }
      }
    });
    return {patches, depth(), 1};
  }

  // The transpose of `gather`. Each line of the input collects its own share.
  void scatter(int64_t first, int64_t images) const {
    for_each_part(images * down.in, threads, [&](int64_t line) {
      T* to = x_grad + first * in_size() + line * across.in * channels;
      std::fill_n(to, across.in * channels, T(0));
      for (int64_t u = 0; u < down.taps; u++) {
        const int64_t offset = line % down.in + down.padding - u * down.dilation;
        if (offset < 0 || offset % down.stride || offset / down.stride >= down.out) continue;
        const int64_t row = line / down.in * down.out + offset / down.stride;
        for (int64_t column = 0; column < across.out; column++) {
          const T* from = patches + (row * across.out + column) * depth() + u * across.taps * channels;
          for (int64_t v = 0; v < across.taps; v++, from += channels) {
            const int64_t j = column * across.stride - across.padding + v * across.dilation;
            if (j >= 0 && j < across.in) add(to + j * channels, to + j * channels, from);
          }
        }
      }
    });
  }

  // One pixel. Null stands for zeros.
  __attribute__((always_inline)) void add(T* to, const T* a, const T* b) const {
    const int64_t count = channels;
    int64_t c = 0;
    for (; c + LANES<T> <= count; c += LANES<T>) {
      const Vec<T> value = b ? Vec<T>::loadu(b + c) : Vec<T>(0);
      (a ? Vec<T>::loadu(a + c) + value : value).store(to + c);
    }
    for (; c < count; c++) to[c] = (a ? a[c] : 0) + (b ? b[c] : 0);
  }
};

template <typename T>
void convolution(const int64_t* words) {
  const auto c = unpack<Convolution<T>>(words);
  for (int64_t first = 0; first < c.batch; first += c.images_at_once) {
    const int64_t images = std::min(c.images_at_once, c.batch - first);
    multiply_together<T>(c.threads, images * c.pixels(), c.filters, c.depth(), c.gather(first, images),
                         {c.w, 1, c.depth()}, {c.bias, 0, 1},
                         {c.y + first * c.pixels() * c.filters, c.filters, 1});
  }
}

template <typename T>
void convolution_backward(const int64_t* words) {
  const auto c = unpack<Convolution<T>>(words);
  const Matrix<T> w{c.w, c.depth(), 1}, w_grad{c.w_grad, c.depth(), 1}, none{};
  for (int64_t first = 0; first < c.batch; first += c.images_at_once) {
    const int64_t images = std::min(c.images_at_once, c.batch - first), rows = images * c.pixels();
    const Matrix<T> y_grad{c.y + first * c.pixels() * c.filters, c.filters, 1};
    if (c.w_grad) {
      multiply_together<T>(c.threads, c.filters, c.depth(), rows, y_grad.transposed(),
                           c.gather(first, images), first ? w_grad : none, w_grad);
    }
    if (c.x_grad) {
      T* to = c.patches ? c.patches : c.x_grad + first * c.in_size();
      multiply_together<T>(c.threads, rows, c.depth(), c.filters, y_grad, w, none, {to, c.depth(), 1});
      if (c.patches) c.scatter(first, images);
    }
  }
  if (T one = 1; c.bias) {
    multiply<T>(1, c.filters, c.batch * c.pixels(), {&one, 0, 0}, {c.y, c.filters, 1}, none,
                {c.bias, 0, 1});
  }
}
