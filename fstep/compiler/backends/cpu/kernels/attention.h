// Scaled dot-product attention and its gradients, a head at a time and a band of queries at once.
// As in ATen, a query that may see no key gives zeros.

constexpr int64_t BAND = 4 * ROWS;

template <typename T>
struct Attention {
  int64_t threads, batch, heads, queries, keys, size, is_causal;
  double scale;
  Stack<T> q, k, v, mask, out, log_sums;
  Stack<T> out_grad, q_grad, k_grad, v_grad;  // Null in the forward pass.

  int64_t padded() const { return parts_of(keys, LANES<T>) * LANES<T>; }

  // How many keys the queries before `end` see.
  int64_t seen(int64_t end) const { return is_causal ? std::min(keys, end) : keys; }

  // The transpose of a head's keys or values, laid out once for all of its bands.
  Matrix<T> across(Matrix<T> rows, T* memory) const {
    constexpr int64_t L = LANES<T>;
    const Matrix<T> columns{memory, padded(), 1};
    const int64_t whole_keys = keys / L * L, whole_size = size / L * L;
    for (int64_t j = 0; j < whole_keys; j += L) {
      for (int64_t d = 0; d < whole_size; d += L) {
        at::vec::transpose_mxn<T, L, L>(rows.at(j, d), rows.row, columns.at(d, j), columns.row);
      }
    }
    for (int64_t d = 0; d < size; d++) {
      for (int64_t j = d < whole_size ? whole_keys : 0; j < padded(); j++) {
        *columns.at(d, j) = j < keys ? *rows.at(j, d) : 0;
      }
    }
    return columns;
  }

  // Room for two bands of scores, and then for two results of `across`.
  Matrix<T> bands() const {
    return {scratch<T, Attention>(2 * (BAND + size) * padded()), padded(), 1};
  }

  // The scaled and masked scores of a band, with -inf up to the end of the last vector.
  void score(int64_t b, int64_t h, int64_t first, int64_t rows, Matrix<T> k_across,
             Matrix<T> scores) const {
    const int64_t n = seen(first + rows), end = parts_of(n, LANES<T>) * LANES<T>;
    multiply<T>(rows, end, size, q(b, h).from(first, 0), k_across, {}, scores);
    for (int64_t i = 0; i < rows; i++) {
      T* row = scores.at(i, 0);
      const T* added = mask.data ? mask(b, h).at(first + i, 0) : nullptr;
      const Vec<T> visible(seen(first + i + 1));
      Vec<T> key = Vec<T>::arange(T(0), T(1));
      for (int64_t j = 0; j < end; j += LANES<T>, key = key + Vec<T>(LANES<T>)) {
        Vec<T> x = Vec<T>::loadu(row + j) * Vec<T>(scale);
        if (added) x = x + Vec<T>::loadu(added + j, std::min(LANES<T>, n - j));
        Vec<T>::blendv(Vec<T>(-INFINITY), x, key < visible).store(row + j);
      }
    }
  }
};

template <typename T>
void attention(const int64_t* words) {
  const auto x = unpack<Attention<T>>(words);
  for_each_part(x.batch * x.heads, x.threads, [&](int64_t part) {
    const int64_t b = part / x.heads, h = part % x.heads;
    const Matrix<T> p = x.bands(), k_across = x.across(x.k(b, h), p.at(2 * BAND, 0));
    for (int64_t first = 0; first < x.queries; first += BAND) {
      const int64_t rows = std::min(BAND, x.queries - first), n = x.seen(first + rows);
      x.score(b, h, first, rows, k_across, p);
      for (int64_t i = 0; i < rows; i++) {
        T* row = p.at(i, 0);
        Vec<T> tops(-INFINITY), sums(0);
        for (int64_t j = 0; j < n; j += LANES<T>) tops = maximum(tops, Vec<T>::loadu(row + j));
        T top = at::vec::vec_reduce_all<T>([](Vec<T>& a, Vec<T>& b) { return maximum(a, b); }, tops);
        if (top == -INFINITY) top = 0;
        for (int64_t j = 0; j < n; j += LANES<T>) {
          Vec<T> weights = inlined::exp(Vec<T>::loadu(row + j) - Vec<T>(top));
          weights.store(row + j);
          sums = sums + weights;
        }
        T sum = sum_of(sums);
        if (sum == 0) sum = 1;
        for (int64_t j = 0; j < n; j += LANES<T>) {
          (Vec<T>::loadu(row + j) * Vec<T>(1 / sum)).store(row + j);
        }
        *x.log_sums(b, h).at(first + i, 0) = top + std::log(sum);
      }
      multiply<T>(rows, x.size, n, p, x.v(b, h), {}, x.out(b, h).from(first, 0));
    }
  });
}

template <typename T>
void attention_backward(const int64_t* words) {
  const auto x = unpack<Attention<T>>(words);
  for_each_part(x.batch * x.heads, x.threads, [&](int64_t part) {
    const int64_t b = part / x.heads, h = part % x.heads;
    const Matrix<T> p = x.bands(), k_across = x.across(x.k(b, h), p.at(2 * BAND, 0));
    const Matrix<T> v_across = x.across(x.v(b, h), k_across.at(x.size, 0));
    const Matrix<T> p_grad = p.from(BAND, 0), k_grad = x.k_grad(b, h), v_grad = x.v_grad(b, h);
    for (int64_t j = 0; j < x.keys; j++) {
      std::fill_n(k_grad.at(j, 0), x.size, T(0));
      std::fill_n(v_grad.at(j, 0), x.size, T(0));
    }
    for (int64_t first = 0; first < x.queries; first += BAND) {
      const int64_t rows = std::min(BAND, x.queries - first), n = x.seen(first + rows);
      const Matrix<T> out = x.out(b, h).from(first, 0), out_grad = x.out_grad(b, h).from(first, 0);
      x.score(b, h, first, rows, k_across, p);
      multiply<T>(rows, parts_of(n, LANES<T>) * LANES<T>, x.size, out_grad, v_across, {}, p_grad);
      for (int64_t i = 0; i < rows; i++) {
        Vec<T> products(0);
        for (int64_t d = 0; d < x.size; d += LANES<T>) {
          const int64_t count = std::min(LANES<T>, x.size - d);
          products = at::vec::fmadd(Vec<T>::loadu(out.at(i, d), count),
                                    Vec<T>::loadu(out_grad.at(i, d), count), products);
        }
        const Vec<T> mean(sum_of(products)), log_sum(*x.log_sums(b, h).at(first + i, 0));
        for (int64_t j = 0; j < n; j += LANES<T>) {
          Vec<T> weights = inlined::exp(Vec<T>::loadu(p.at(i, j)) - log_sum);
          weights.store(p.at(i, j));
          (weights * (Vec<T>::loadu(p_grad.at(i, j)) - mean) * Vec<T>(x.scale)).store(p_grad.at(i, j));
        }
      }
      multiply<T>(n, x.size, rows, p.transposed(), out_grad, v_grad, v_grad);
      multiply<T>(n, x.size, rows, p_grad.transposed(), x.q(b, h).from(first, 0), k_grad, k_grad);
      multiply<T>(rows, x.size, n, p_grad, x.k(b, h), {}, x.q_grad(b, h).from(first, 0));
    }
  });
}
