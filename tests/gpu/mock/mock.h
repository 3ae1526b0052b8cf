// What the two halves of the mock share.
#include <stdatomic.h>

extern atomic_int is_stuck;

// A number that stands for a stream, a module or the like.
long new_handle(void);

// Counts one kernel, unless a graph is capturing it.
int launch(void);

// Defines a call that writes `value` through its first argument.
#define GIVES(name, type, value) \
  int name(type *out) {          \
    *out = (value);              \
    return 0;                    \
  }

// Defines a call that is one kernel.
#define LAUNCHES(name) \
  int name(void) { return launch(); }
