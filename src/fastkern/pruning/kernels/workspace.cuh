// One item's scratch memory: a symmetric matrix in fp64, and six vectors.
#pragma once

struct Workspace {
  double* matrix;
  i64 side;

  INLINE Workspace(const Arguments& a, i64 item)
      : matrix(a.workspace + item * a.side * (a.side + 6)), side(a.side) {}
  // For an item whose own matrix is smaller than the largest.
  INLINE Workspace(const Arguments& a, i64 item, int own_side) : Workspace(a, item) {
    side = own_side;
  }
  INLINE double* row(int index) const { return matrix + index * side; }
  INLINE double* vector(int index) const { return row(side + index); }
};

INLINE bool is_finite(double value) { return value - value == 0; }
