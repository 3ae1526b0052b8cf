// c = start + a @ b, blocked as in Goto and van de Geijn's "Anatomy of high-performance matrix
// multiplication". Each entry is summed in one order, however many threads share the work.

#ifdef CPU_CAPABILITY_AVX512
constexpr int VECTORS = 4;  // A tile's sums fill three quarters of the registers.
#else
constexpr int VECTORS = 2;
#endif
constexpr int ROWS = 6;
constexpr int64_t DEPTH = 128, WIDTH = 256, HEIGHT = 8 * ROWS;  // Of the blocks that stay in L2.

template <typename T>
constexpr int64_t PANEL = VECTORS * LANES<T>;

// Fetches the next block into the cache, a line at a time, while this one is multiplied.
struct Ahead {
  const char* run = nullptr;
  int64_t runs = 0, length = 0, stride = 0, at = 0;

  Ahead() = default;
  template <typename T>
  Ahead(int64_t height, int64_t width, Matrix<T> block) {
    if (block.column != 1) std::swap(height, width), block = block.transposed();
    if (block.column != 1 || width <= 0) return;
    const int64_t slack = reinterpret_cast<uintptr_t>(block.data) % 64;
    run = reinterpret_cast<const char*>(block.data) - slack;
    runs = height, length = width * sizeof(T) + slack, stride = block.row * sizeof(T);
  }

  void fetch() {
    if (runs <= 0) return;
    __builtin_prefetch(run + at, 0, 2);
    __builtin_prefetch(run + at + 64, 0, 2);
    if ((at += 128) >= length) at = 0, run += stride, runs--;
  }
};

// R rows of `columns` entries. `b` can be read to the end of the last vector.
template <typename T, int R, int V>
void tile(int64_t depth, int64_t columns, const Matrix<T>& a, const Matrix<T>& b,
          const Matrix<T>& start, const Matrix<T>& c, Ahead& ahead) {
  constexpr int64_t L = LANES<T>;
  Vec<T> sums[R][V];
#pragma GCC unroll 24
  for (int i = 0; i < R * V; i++) sums[i / V][i % V] = Vec<T>(0);
  const T *left = a.data, *right = b.data;
  const int64_t row = a.row, left_step = a.column, right_step = b.row;
#pragma GCC unroll 24
  for (int i = 0; i < R * V; i += 2) __builtin_prefetch(c.data + i / V * c.row + i % V * L, 1);
  auto add_product = [&]() __attribute__((always_inline)) {
    Vec<T> across[V];
#pragma GCC unroll 4
    for (int v = 0; v < V; v++) across[v] = Vec<T>::loadu(right + v * L);
#pragma GCC unroll 6
    for (int r = 0; r < R; r++) {
      Vec<T> factor(left[r * row]);
#pragma GCC unroll 4
      for (int v = 0; v < V; v++) sums[r][v] = at::vec::fmadd(factor, across[v], sums[r][v]);
    }
    left += left_step, right += right_step;
  };
  for (; depth >= 8; depth -= 8) {
    ahead.fetch();
#pragma GCC unroll 2
    for (int k = 0; k < 8; k++) add_product();
  }
#pragma GCC unroll 1
  for (; depth > 0; depth--) add_product();
  const bool is_whole = columns == V * L;
  T edge[R * V * L];
  const Matrix<T> to = is_whole ? c : Matrix<T>{edge, V * L, 1}, from = start;
#pragma GCC unroll 24
  for (int i = 0; i < R * V; i++) {
    Vec<T> sum = sums[i / V][i % V];
    if (is_whole && from.data) sum = sum + Vec<T>::loadu(from.data + i / V * from.row + i % V * L);
    sum.store(to.data + i / V * to.row + i % V * L);
  }
  if (is_whole) return;
#pragma GCC unroll 1
  for (int r = 0; r < R; r++) {
#pragma GCC unroll 1
    for (int64_t j = 0; j < columns; j++) {
      c.data[r * c.row + j] = edge[r * V * L + j] + (from.data ? from.data[r * from.row + j] : 0);
    }
  }
}

template <typename T, int... I>
constexpr auto all_tiles(std::integer_sequence<int, I...>) {
  return std::array{&tile<T, I / VECTORS + 1, I % VECTORS + 1>...};
}

template <typename T>
constexpr auto TILES = all_tiles<T>(std::make_integer_sequence<int, ROWS * VECTORS>());

// Lays `b` out as panels of `depth` rows of PANEL entries, the last one filled up with zeros.
template <typename T>
void pack_right(int64_t depth, int64_t width, Matrix<T> b, T* packed) {
  constexpr int64_t L = LANES<T>, P = PANEL<T>;
  auto place = [&](int64_t k, int64_t j) { return packed + j / P * depth * P + k * P + j % P; };
  const int64_t whole = b.column == 1 || b.row == 1 ? width / L * L : 0;
  if (b.column == 1) {
    for (int64_t k = 0; k < depth; k++) {
      for (uint64_t j = 0; j < whole; j += L) Vec<T>::loadu(b.at(k, 0) + j).store(place(k, j));
    }
  } else {
    for (int64_t j = 0; j < whole; j += L) {
      int64_t k = 0;
      for (; k + L <= depth; k += L) {
        at::vec::transpose_mxn<T, L, L>(b.at(k, j), b.column, place(k, j), P);
      }
      for (; k < depth; k++) {
        for (int64_t i = 0; i < L; i++) place(k, j)[i] = *b.at(k, j + i);
      }
    }
  }
  for (int64_t j = whole; j < width; j += L) {
    const int64_t count = std::min(L, width - j);
    for (int64_t k = 0; k < depth; k++) {
      T* to = place(k, j);
      Vec<T>(0).store(to);
      for (int64_t i = 0; i < count; i++) to[i] = *b.at(k, j + i);
    }
  }
}

// The columns of a transposed `a` lie far apart, and would evict each other from the cache.
template <typename T>
Matrix<T> pack_left(int64_t height, int64_t depth, Matrix<T> a, T* packed) {
  for (int64_t k = 0; k < depth; k++) {
    const T* from = a.at(0, k);
    int64_t i = 0;
    for (; i + LANES<T> <= height; i += LANES<T>) {
      Vec<T>::loadu(from + i).store(packed + k * HEIGHT + i);
    }
    for (; i < height; i++) packed[k * HEIGHT + i] = from[i];
  }
  return {packed, 1, HEIGHT};
}

// On one thread. The rows of `start` and `c` are contiguous, and `start` may be null or `c`.
template <typename T>
void multiply(int64_t m, int64_t n, int64_t k, Matrix<T> a, Matrix<T> b, Matrix<T> start, Matrix<T> c) {
  constexpr int64_t L = LANES<T>, P = PANEL<T>, CACHED = 16384 / sizeof(T);
  T* right = scratch<T, struct Packed>(DEPTH * (WIDTH + HEIGHT));
  const bool packs_right = !(b.column == 1 && n % L == 0 && k * b.row <= CACHED);
  const bool packs_left = a.row == 1 && a.column > 1 && k * a.column > CACHED;
  for (int64_t j0 = 0; j0 < n; j0 += WIDTH) {
    const int64_t width = std::min(WIDTH, n - j0);
    for (int64_t k0 = 0; k0 < k; k0 += DEPTH) {
      const int64_t depth = std::min(DEPTH, k - k0);
      if (packs_right) pack_right(depth, width, b.from(k0, j0), right);
      const int64_t k1 = k0 + DEPTH < k ? k0 + DEPTH : 0, j1 = k1 ? j0 : j0 + WIDTH;
      Ahead next_right(std::min(DEPTH, k - k1), std::min(WIDTH, n - j1), b.from(k1, j1));
      for (int64_t i0 = 0; i0 < m; i0 += HEIGHT) {
        const int64_t height = std::min(HEIGHT, m - i0);
        Matrix<T> left = a.from(i0, k0);
        if (packs_left) left = pack_left(height, depth, left, right + DEPTH * WIDTH);
        const int64_t i1 = i0 + HEIGHT < m ? i0 + HEIGHT : 0, k2 = i1 ? k0 : k1;
        Ahead next_left;
        if (i1 || j1 < n) next_left = {std::min(HEIGHT, m - i1), std::min(DEPTH, k - k2), a.from(i1, k2)};
        for (int64_t i = 0, rows; i < height; i += rows) {
          // A tile of one or two rows has too few sums to keep the multipliers busy.
          rows = height - i > ROWS && height - i <= 8 ? 4 : std::min<int64_t>(ROWS, height - i);
          for (int64_t j = 0; j < width; j += P) {
            const int64_t columns = std::min(P, width - j);
            const Matrix<T> to = c.from(i0 + i, j0 + j);
            TILES<T>[(rows - 1) * VECTORS + (columns - 1) / L](
                depth, columns, left.from(i, 0),
                packs_right ? Matrix<T>{right + j * depth, P, 1} : b.from(k0, j0 + j),
                k0 ? to : start.from(i0 + i, j0 + j), to, next_left.runs > 0 ? next_left : next_right);
          }
        }
      }
    }
  }
}

// Of all ways to cut the result into `parts`, that in which each has the least to do.
inline std::pair<int64_t, int64_t> sides_of_part(int64_t m, int64_t n, int64_t parts) {
  std::pair<int64_t, int64_t> best{m, n};
  for (int64_t down = 1; down <= parts; down++) {
    const int64_t height = parts_of(m, down), width = std::min(n, parts_of(n, parts / down * 16) * 16);
    if ((height + 8) * (width + 8) <= (best.first + 8) * (best.second + 8)) best = {height, width};
  }
  return best;
}

template <typename T>
void multiply_together(int64_t threads, int64_t m, int64_t n, int64_t k, Matrix<T> a, Matrix<T> b,
                       Matrix<T> start, Matrix<T> c) {
  if (threads == 1) return multiply(m, n, k, a, b, start, c);
  const auto sides = sides_of_part(m, n, threads);
  const int64_t height = sides.first, width = sides.second, across = parts_of(n, width);
  for_each_part(parts_of(m, height) * across, threads, [&](int64_t part) {
    const int64_t i = part / across * height, j = part % across * width;
    multiply(std::min(height, m - i), std::min(width, n - j), k, a.from(i, 0), b.from(0, j),
             start.from(i, j), c.from(i, j));
  });
}

template <typename T>
void product(const int64_t* words) {
  struct Arguments {
    int64_t threads, batch, m, n, k;
    Stack<T> a, b, start, c;
  };
  const auto x = unpack<Arguments>(words);
  const bool shares_items = x.batch % x.threads == 0 || x.batch > 2 * x.threads;
  for_each_part(x.batch, shares_items ? x.threads : 1, [&](int64_t i) {
    multiply_together(shares_items ? 1 : x.threads, x.m, x.n, x.k, x.a(0, i), x.b(0, i),
                      x.start(0, i), x.c(0, i));
  });
}
