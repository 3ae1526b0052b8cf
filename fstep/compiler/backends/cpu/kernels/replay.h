// Runs a stretch of kernel launches from a table. `script.py` writes the tables:
//
//     releases the GIL?, bases, their positions in `values`...,
//     launches, and for each: kernel, arguments, (base, offset)...
//
// An argument is its base plus its offset. Base 0 is zero, 1 is the arena, and the rest are the
// addresses of tensors, or integers that Python has computed from symbolic sizes.

#include <Python.h>

#include <chrono>
#include <string>
#include <vector>

using Kernel = void (*)(const int64_t*);
using AddressOf = void* (*)(PyObject*);

// Returns where the table goes on.
static const int64_t* launch(
    int64_t launches, const int64_t* table, const Kernel* kernels, const int64_t* bases) {
  static thread_local std::vector<int64_t> arguments(64);
  for (; launches > 0; launches--) {
    Kernel kernel = kernels[*table++];
    size_t count = *table++;
    if (count > arguments.size()) arguments.resize(count);
    for (size_t i = 0; i < count; i++, table += 2) arguments[i] = bases[table[0]] + table[1];
    kernel(arguments.data());
  }
  return table;
}

extern "C" void replay(
    const int64_t* table, PyObject* values, int64_t arena, const Kernel* kernels, AddressOf address) {
  PyThreadState* released = nullptr;
  std::string failure;
  try {
    bool releases = *table++;
    std::vector<int64_t> bases(2 + *table++);
    bases[1] = arena;
    for (size_t i = 2; i < bases.size(); i++) {
      PyObject* value = PyList_GET_ITEM(values, *table++);
      bases[i] = PyLong_Check(value) ? PyLong_AsLongLong(value) : reinterpret_cast<int64_t>(address(value));
    }
    if (releases) released = PyEval_SaveThread();
    launch(*table, table + 1, kernels, bases.data());
  } catch (const std::exception& error) {
    failure = std::string("A compiled kernel failed: ") + error.what();
  }
  if (released) PyEval_RestoreThread(released);
  if (!failure.empty()) PyErr_SetString(PyExc_RuntimeError, failure.c_str());
}

// Runs all of a table's launches `length` times, and moves each of the `count` bases on by its step
// in between. `barrier` is the number of launches before it, and the base and offset of a bool that
// must then be true. Returns the number of whole runs. It stops early if that bool is false, if a kernel
// fails before the barrier, or once it is time for Python to look for signals.
extern "C" int64_t repeat(const int64_t* table, const int64_t* barrier, const Kernel* kernels,
                          int64_t* bases, const int64_t* steps, int64_t count, int64_t length) {
  int64_t done = 0;
  std::string failure;
  PyThreadState* released = PyEval_SaveThread();
  const auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(200);
  bool is_writing = false;
  try {
    while (done < length) {
      is_writing = barrier[0] == 0;
      const int64_t* rest = launch(barrier[0], table + 1, kernels, bases);
      const bool* is_sound = reinterpret_cast<const bool*>(bases[barrier[1]] + barrier[2]);
      if (is_sound && !*is_sound) break;
      is_writing = true;
      launch(*table - barrier[0], rest, kernels, bases);
      for (int64_t i = 0; i < count; i++) bases[i] += steps[i];
      if (++done % 16 == 0 && std::chrono::steady_clock::now() > end) break;
    }
  } catch (const std::exception& error) {
    if (is_writing) failure = std::string("A compiled kernel failed: ") + error.what();
  }
  PyEval_RestoreThread(released);
  if (!failure.empty()) PyErr_SetString(PyExc_RuntimeError, failure.c_str());
  return done;
}

extern "C" void affirm(const int64_t* words) { *reinterpret_cast<bool*>(words[0]) = true; }
