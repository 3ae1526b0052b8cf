// out = table, or zeros, with each row of `rows` added at its index, in order.

template <typename T>
void add_rows(const int64_t* words) {
  struct Arguments {
    int64_t threads, height, width, count, padding;
    T *table, *rows;
    int64_t* indices;
    T* out;
  };
  const auto a = unpack<Arguments>(words);
  const int64_t share = parts_of(a.height, a.threads);
  for_each_part(parts_of(a.height, share), a.threads, [&](int64_t part) {
    const int64_t first = part * share, end = std::min(a.height, first + share);
    const int64_t offset = first * a.width, size = (end - first) * a.width;
    if (!a.table) std::fill_n(a.out + offset, size, T(0));
    if (a.table && a.table != a.out) std::copy_n(a.table + offset, size, a.out + offset);
    for (int64_t i = 0; i < a.count; i++) {
      const int64_t index = a.indices[i];
      if (index < first || index >= end || index == a.padding) continue;
      T *to = a.out + index * a.width, *from = a.rows + i * a.width;
      for (int64_t j = 0; j < a.width; j += LANES<T>) {
        const int64_t count = std::min(LANES<T>, a.width - j);
        (Vec<T>::loadu(to + j, count) + Vec<T>::loadu(from + j, count)).store(to + j, count);
      }
    }
  });
}
