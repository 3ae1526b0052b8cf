// A recurrent layer's loop over time, forward and backward, as `compiler/recurrence.py` defines it.
// The rows of a batch do not depend on each other, so a thread takes its rows through all steps.

enum Kind : int64_t { LSTM, GRU, RNN_TANH, RNN_RELU };

// The right factor of many products, laid out once for all of them.
template <typename T>
struct Panels {
  int64_t k, n;
  T* data;

  static int64_t room(int64_t k, int64_t n) { return k * parts_of(n, PANEL<T>) * PANEL<T>; }

  void fill(Matrix<T> b, int64_t threads) const {
    for_each_part(b.data ? parts_of(n, PANEL<T>) : 0, threads, [&](int64_t panel) {
      const int64_t j = panel * PANEL<T>;
      pack_right(k, std::min(PANEL<T>, n - j), b.from(0, j), data + j * k);
    });
  }

  // c = start + a @ these.
  void multiply(int64_t m, Matrix<T> a, Matrix<T> start, Matrix<T> c) const {
    constexpr int64_t P = PANEL<T>;
    Ahead nothing;
    for (int64_t j = 0; j < n; j += P) {
      const int64_t columns = std::min(P, n - j);
      for (int64_t k0 = 0; k0 < k; k0 += DEPTH) {
        for (int64_t i = 0, rows; i < m; i += rows) {
          rows = m - i > ROWS && m - i <= 8 ? 4 : std::min<int64_t>(ROWS, m - i);
          TILES<T>[(rows - 1) * VECTORS + (columns - 1) / LANES<T>](
              std::min(DEPTH, k - k0), columns, a.from(i, k0), {data + j * k + k0 * P, P, 1},
              (k0 ? c : start).from(i, j), c.from(i, j), nothing);
        }
      }
    }
  }
};

// Some lanes of a row, which may hold several gates of `size` entries each.
template <typename T>
struct Lanes {
  int64_t at, count, size;

  Vec<T> load(const T* row, int gate = 0) const {
    const T* from = row + gate * size + at;
    return count == LANES<T> ? Vec<T>::loadu(from) : Vec<T>::loadu(from, count);
  }
  void store(Vec<T> value, T* row, int gate = 0) const {
    T* to = row + gate * size + at;
    count == LANES<T> ? value.store(to) : value.store(to, count);
  }
};

template <typename T, typename Work>
void for_lanes(int64_t size, const Work& work) {
  int64_t at = 0;
  for (; at + LANES<T> <= size; at += LANES<T>) work(Lanes<T>{at, LANES<T>, size});
  if (at < size) work(Lanes<T>{at, size - at, size});
}

template <typename T>
Vec<T> logistic(Vec<T> x) { return Vec<T>(1) / (Vec<T>(1) + inlined::exp(x.neg())); }

template <typename T>
Vec<T> logistic_slope(Vec<T> y) { return y * (Vec<T>(1) - y); }

template <typename T>
Vec<T> tanh_slope(Vec<T> y) { return Vec<T>(1) - y * y; }

template <typename T>
struct Recurrence {
  // A cell state has `size` entries, a hidden state `width`, and a row of gates `span`.
  int64_t threads, kind, steps, batch, size, width, span;
  T *weight, *projection;
  int64_t* batch_sizes;
  T *hiddens, *cells, *gates;
  T *inputs, *hidden, *cell, *bias;                                 // Null in the backward pass.
  T *given, *last_cell_grad, *input_grads, *hidden_grads, *cell_grad;  // Null in the forward pass.
};

// One thread's rows. Packed sequences are sorted by length, so those are dealt out in turn.
template <typename T>
struct Share {
  const Recurrence<T>& x;
  int64_t first, skip, most;

  Share(const Recurrence<T>& x, int64_t part) : x(x), most(parts_of(x.batch, x.threads)) {
    first = x.batch_sizes ? part : part * most, skip = x.batch_sizes ? x.threads : 1;
  }

  int64_t before(int64_t end) const {
    return std::clamp<int64_t>(parts_of(std::min(end, x.batch) - first, skip), 0, most);
  }
  int64_t rows() const { return before(x.batch); }
  int64_t moving(int64_t t) const { return before(x.batch_sizes ? x.batch_sizes[t] : x.batch); }

  Matrix<T> of(T* data, int64_t columns, int64_t t = 0) const {
    return {data + (t * x.batch + first) * columns, skip * columns, 1};
  }
};

template <typename T>
void copy_rows(int64_t begin, int64_t end, int64_t columns, Matrix<T> from, Matrix<T> to) {
  for (int64_t i = begin; i < end; i++) std::copy_n(from.at(i, 0), columns, to.at(i, 0));
}

// One row's step. `gates` may be `input`.
template <typename T>
void advance(const Recurrence<T>& x, const T* input, const T* product, const T* hidden,
             const T* cell, T* gates, T* new_hidden, T* new_cell) {
  const int64_t kind = x.kind, size = x.size;
  auto activate = [&](int64_t first, int64_t count, auto function) {
    const T *left = input + first * size, *right = product + first * size;
    T* to = gates + first * size;
    for_lanes<T>(count * size, [&](Lanes<T> v) { v.store(function(v.load(left) + v.load(right)), to); });
  };
  auto sigmoid = [](Vec<T> sum) { return logistic(sum); };
  auto tanh = [](Vec<T> sum) { return inlined::tanh(sum); };
  if (kind == LSTM) {
    activate(0, 2, sigmoid), activate(2, 1, tanh), activate(3, 1, sigmoid);
    for_lanes<T>(size, [&](Lanes<T> v) {
      const Vec<T> c = v.load(gates, 1) * v.load(cell) + v.load(gates, 0) * v.load(gates, 2);
      v.store(c, new_cell);
      v.store(v.load(gates, 3) * inlined::tanh(c), new_hidden);
    });
  } else if (kind == GRU) {
    activate(0, 2, sigmoid);
    for_lanes<T>(size, [&](Lanes<T> v) {
      const Vec<T> c = v.load(product, 2), n = inlined::tanh(v.load(input, 2) + v.load(gates, 0) * c);
      v.store(c, new_cell);
      v.store(n, gates, 2);
      v.store(n + v.load(gates, 1) * (v.load(hidden) - n), new_hidden);
    });
  } else {
    if (kind == RNN_TANH) activate(0, 1, tanh);
    if (kind == RNN_RELU) activate(0, 1, [](Vec<T> sum) { return maximum(sum, Vec<T>(0)); });
    std::copy_n(gates, size, new_hidden);
    std::copy_n(cell, size, new_cell);
  }
}

template <typename T>
void recurrence(const int64_t* words) {
  const auto x = unpack<Recurrence<T>>(words);
  const int64_t room = Panels<T>::room(x.width, x.span);
  T* memory = scratch<T, Panels<T>>(room + Panels<T>::room(x.size, x.width));
  const Panels<T> weight{x.width, x.span, memory}, projection{x.size, x.width, memory + room};
  weight.fill({x.weight, 1, x.width}, x.threads);
  projection.fill({x.projection, 1, x.size}, x.threads);
  for_each_part(x.threads, x.threads, [&](int64_t part) {
    const Share<T> own(x, part);
    const int64_t rows = own.rows(), stride = x.span + x.size;
    const Matrix<T> products{scratch<T, Share<T>>(rows * stride), stride, 1};
    copy_rows(0, rows, x.width, own.of(x.hidden, x.width), own.of(x.hiddens, x.width));
    copy_rows(0, rows, x.size, own.of(x.cell, x.size), own.of(x.cells, x.size));
    for (int64_t t = 0; t < x.steps; t++) {
      const int64_t moving = own.moving(t);
      const Matrix<T> inputs = own.of(x.inputs, x.span, t), gates = own.of(x.gates, x.span, t);
      const Matrix<T> h = own.of(x.hiddens, x.width, t), new_h = own.of(x.hiddens, x.width, t + 1);
      const Matrix<T> c = own.of(x.cells, x.size, t), new_c = own.of(x.cells, x.size, t + 1);
      const Matrix<T> out = x.projection ? products.from(0, x.span) : new_h;
      weight.multiply(moving, h, {x.bias, 0, 1}, products);
      for (int64_t i = 0; i < moving; i++) {
        advance(x, inputs.at(i, 0), products.at(i, 0), h.at(i, 0), c.at(i, 0), gates.at(i, 0),
                out.at(i, 0), new_c.at(i, 0));
      }
      if (x.projection) projection.multiply(moving, out, {}, new_h);
      copy_rows(moving, rows, x.width, h, new_h);
      copy_rows(moving, rows, x.size, c, new_c);
      for (int64_t i = moving; i < rows; i++) std::fill_n(gates.at(i, 0), x.span, T(0));
    }
  });
}

// One row's step backward. It updates `cell_grad`, and a GRU adds to the `earlier` hidden state's
// gradient. `input_grad` may be `gates`, and only a GRU has another `product_grad`.
template <typename T>
void retreat(const Recurrence<T>& x, const T* grad, const T* gates, const T* hidden, const T* cell,
             const T* new_cell, T* cell_grad, T* earlier, T* input_grad, T* product_grad) {
  if (x.kind == LSTM) {
    for_lanes<T>(x.size, [&](Lanes<T> v) {
      const Vec<T> i = v.load(gates, 0), f = v.load(gates, 1), g = v.load(gates, 2), o = v.load(gates, 3);
      const Vec<T> from = v.load(grad), squashed = inlined::tanh(v.load(new_cell));
      const Vec<T> total = v.load(cell_grad) + from * o * tanh_slope(squashed);
      v.store(total * g * logistic_slope(i), input_grad, 0);
      v.store(total * v.load(cell) * logistic_slope(f), input_grad, 1);
      v.store(total * i * tanh_slope(g), input_grad, 2);
      v.store(from * squashed * logistic_slope(o), input_grad, 3);
      v.store(total * f, cell_grad);
    });
  } else if (x.kind == GRU) {
    for_lanes<T>(x.size, [&](Lanes<T> v) {
      const Vec<T> r = v.load(gates, 0), z = v.load(gates, 1), n = v.load(gates, 2), from = v.load(grad);
      const Vec<T> n_grad = from * (Vec<T>(1) - z) * tanh_slope(n);
      const Vec<T> r_grad = n_grad * v.load(new_cell) * logistic_slope(r);
      const Vec<T> z_grad = from * (v.load(hidden) - n) * logistic_slope(z);
      v.store(r_grad, input_grad, 0), v.store(r_grad, product_grad, 0);
      v.store(z_grad, input_grad, 1), v.store(z_grad, product_grad, 1);
      v.store(n_grad, input_grad, 2), v.store(n_grad * r, product_grad, 2);
      v.store(v.load(earlier) + from * z, earlier);
    });
  } else {
    for_lanes<T>(x.size, [&](Lanes<T> v) {
      const Vec<T> y = v.load(gates), from = v.load(grad), zero(0);
      v.store(x.kind == RNN_TANH ? from * tanh_slope(y) : Vec<T>::blendv(from, zero, y <= zero), input_grad);
    });
  }
}

template <typename T>
void recurrence_backward(const int64_t* words) {
  const auto x = unpack<Recurrence<T>>(words);
  const int64_t room = Panels<T>::room(x.span, x.width);
  T* memory = scratch<T, Panels<T>>(room + Panels<T>::room(x.width, x.size));
  const Panels<T> weight{x.span, x.width, memory}, projection{x.width, x.size, memory + room};
  weight.fill({x.weight, x.width, 1}, x.threads);
  projection.fill({x.projection, x.size, 1}, x.threads);
  for_each_part(x.threads, x.threads, [&](int64_t part) {
    const Share<T> own(x, part);
    const int64_t rows = own.rows(), stride = x.span + x.size;
    const Matrix<T> spare{scratch<T, Share<T>>(rows * stride), stride, 1};
    const Matrix<T> cell_grad = own.of(x.cell_grad, x.size);
    auto start = [&](int64_t t) {
      const Matrix<T> grads = own.of(x.hidden_grads, x.width, t);
      if (x.given != x.hidden_grads) copy_rows(0, rows, x.width, own.of(x.given, x.width, t), grads);
      return grads;
    };
    copy_rows(0, rows, x.size, own.of(x.last_cell_grad, x.size), cell_grad);
    Matrix<T> later = start(x.steps);
    for (int64_t t = x.steps - 1; t >= 0; t--) {
      const int64_t moving = own.moving(t);
      const Matrix<T> gates = own.of(x.gates, x.span, t), h = own.of(x.hiddens, x.width, t);
      const Matrix<T> c = own.of(x.cells, x.size, t), new_c = own.of(x.cells, x.size, t + 1);
      const Matrix<T> input_grads = own.of(x.input_grads, x.span, t), earlier = start(t);
      const Matrix<T> product_grads = x.kind == GRU ? spare : input_grads;
      const Matrix<T> grads = x.projection ? spare.from(0, x.span) : later;
      if (x.projection) projection.multiply(moving, later, {}, grads);
      for (int64_t i = 0; i < moving; i++) {
        retreat(x, grads.at(i, 0), gates.at(i, 0), h.at(i, 0), c.at(i, 0), new_c.at(i, 0),
                cell_grad.at(i, 0), earlier.at(i, 0), input_grads.at(i, 0), product_grads.at(i, 0));
      }
      weight.multiply(moving, product_grads, earlier, earlier);
      for (int64_t i = moving; i < rows; i++) {
        for (int64_t j = 0; j < x.width; j++) *earlier.at(i, j) += *later.at(i, j);
        std::fill_n(input_grads.at(i, 0), x.span, T(0));
      }
      later = earlier;
    }
  });
}
