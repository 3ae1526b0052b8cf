// The Euclidean norm of each of some dense tensors. Short runs are summed in the tensors' own type,
// and the runs in double precision, in a fixed order.

constexpr int64_t RUN = 16384;

template <typename T>
double sum_of_squares(const T* x, int64_t count) {
  constexpr int64_t L = LANES<T>;
  Vec<T> sums[4] = {T(0), T(0), T(0), T(0)};
  int64_t i = 0;
  for (; i + 4 * L <= count; i += 4 * L) {
#pragma GCC unroll 4
    for (int j = 0; j < 4; j++) {
      Vec<T> value = Vec<T>::loadu(x + i + j * L);
      sums[j] = at::vec::fmadd(value, value, sums[j]);
    }
  }
  double sum = sum_of(sums[0] + sums[1] + (sums[2] + sums[3]));
  for (; i < count; i++) sum += x[i] * x[i];
  return sum;
}

template <typename T>
void norm(const int64_t* words) {
  struct Arguments {
    int64_t threads, count;
    T *x, *out;
  };
  const auto a = unpack<Arguments>(words);
  const int64_t runs = parts_of(a.count, RUN), share = parts_of(runs, a.threads);
  double* sums = scratch<double, struct Sums>(runs);
  for_each_part(a.threads, a.threads, [&](int64_t part) {
    for (int64_t run = part * share; run < std::min(runs, (part + 1) * share); run++) {
      sums[run] = sum_of_squares(a.x + run * RUN, std::min(RUN, a.count - run * RUN));
    }
  });
  double sum = 0;
  for (int64_t run = 0; run < runs; run++) sum += sums[run];
  *a.out = std::sqrt(sum);
}

// The words are a count, the size of a scalar, the result, and the scalars.
extern "C" void stack(const int64_t* words) {
  for (int64_t i = 0; i < words[0]; i++) {
    std::memcpy(reinterpret_cast<char*>(words[2]) + i * words[1],
                reinterpret_cast<char*>(words[3 + i]), words[1]);
  }
}
