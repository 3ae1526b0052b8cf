// Runs a stretch of kernel launches from a table. `script.py` writes the tables:
//
//     releases the GIL?, bases, their positions in `values`...,
//     launches, and for each: kernel, arguments, (base, offset)...
//
// An argument is its base plus its offset. Base 0 is zero, 1 is the arena, and the rest are the
// addresses of tensors, or integers that Python has computed from symbolic sizes.

#include <Python.h>

#include <string>
#include <vector>

using Kernel = void (*)(const int64_t*);
using AddressOf = void* (*)(PyObject*);

static void launch_all(const int64_t* table, const Kernel* kernels, const int64_t* bases) {
  std::vector<int64_t> arguments(64);
  for (int64_t launches = *table++; launches > 0; launches--) {
    Kernel kernel = kernels[*table++];
    size_t count = *table++;
    if (count > arguments.size()) arguments.resize(count);
    for (size_t i = 0; i < count; i++, table += 2) arguments[i] = bases[table[0]] + table[1];
    kernel(arguments.data());
  }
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
    launch_all(table, kernels, bases.data());
  } catch (const std::exception& error) {
    failure = std::string("A compiled kernel failed: ") + error.what();
  }
  if (released) PyEval_RestoreThread(released);
  if (!failure.empty()) PyErr_SetString(PyExc_RuntimeError, failure.c_str());
}

extern "C" void affirm(const int64_t* words) { *reinterpret_cast<bool*>(words[0]) = true; }
