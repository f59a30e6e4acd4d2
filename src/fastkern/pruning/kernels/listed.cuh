// The matrix of an item's real rows and columns, as list_real.cu counted them.
#pragma once
#include "workspace.cuh"

// An item's counters in listed_reflect.cu.
enum { TAKEN, FINISHED, COUNTERS };

struct Listed {
  int rows, columns;
  Workspace work;

  INLINE Listed(const Arguments& a, int item)
      : rows(load(a.counts + 2 * item)),
        columns(load(a.counts + 2 * item + 1)),
        work(a, item, min(rows, columns)) {}
};
