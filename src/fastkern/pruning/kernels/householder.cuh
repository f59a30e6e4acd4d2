// Householder's reduction of a symmetric matrix A to a tridiagonal one, from the last row up.
//
// The step at `pivot` reflects by I - v v', which clears that row left of its last two entries.
// With p = A v and w = p - (v'p / 2) v, that turns A into A - v w' - w v'.
#pragma once
#include "workspace.cuh"

// An item's vectors. Neighbouring pivots alternate between two copies of their v and p.
enum { DIAGONAL, OFF_DIAGONAL, V, P = V + 2 };

// For the row x left of the diagonal, v is `scale` times x with `shift` added to its last entry.
struct Reflection {
  double norm, shift, scale;

  INLINE Reflection(double square_norm, double last) : norm(sqrt(square_norm)) {
    shift = last < 0 ? -norm : norm;
    // So small a row is nothing beside the square of any fp32 number.
    scale = square_norm > 1e-280 ? inverse_sqrt(square_norm + last * shift) : 0;
  }
};
