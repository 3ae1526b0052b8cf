// What the kernels share. Each takes its arguments as an array of 64-bit words.

#include <cstring>
#include <vector>

template <typename T>
using Vec = at::vec::Vectorized<T>;

template <typename T>
constexpr int64_t LANES = Vec<T>::size();

template <typename T>
struct Matrix {
  T* data;
  int64_t row, column;  // Strides.

  T* at(int64_t i, int64_t j) const { return data + i * row + j * column; }
  Matrix from(int64_t i, int64_t j) const { return {data ? at(i, j) : nullptr, row, column}; }
  Matrix transposed() const { return {data, column, row}; }
};

// Matrices side by side in up to two leading dimensions.
template <typename T>
struct Stack {
  T* data;
  int64_t outer, inner, row, column;

  Matrix<T> operator()(int64_t i, int64_t j) const {
    return {data ? data + i * outer + j * inner : nullptr, row, column};
  }
};

// Reads the words as a struct of pointers, integers and doubles.
template <typename Arguments>
Arguments unpack(const int64_t* words) {
  Arguments arguments;
  std::memcpy(&arguments, words, sizeof arguments);
  return arguments;
}

// Memory that a thread keeps from call to call. `Owner` tells its users apart.
template <typename T, typename Owner>
T* scratch(int64_t count) {
  thread_local std::vector<T> memory;
  if (memory.size() < count + 64) memory.resize(count + 64);
  return reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(memory.data()) + 63) & ~uintptr_t{63});
}

template <typename Work>
void for_each_part(int64_t parts, int64_t threads, const Work& work) {
  if (threads == 1 || parts == 1) {
    for (int64_t part = 0; part < parts; part++) work(part);
    return;
  }
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int64_t part = 0; part < parts; part++) work(part);
}

template <typename T>
T sum_of(Vec<T> lanes) {
  return at::vec::vec_reduce_all<T>([](Vec<T>& a, Vec<T>& b) { return a + b; }, lanes);
}

inline int64_t parts_of(int64_t size, int64_t part) { return (size + part - 1) / part; }
