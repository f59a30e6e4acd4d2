// How the convolution's kernels lay out its weights.
#pragma once

// A slab is the channels of one frame that shared memory holds at a time, in chunks of 16 bytes.
constexpr int CHUNK = 8, SLAB_CHUNKS = 4;
using Chunk = Words<4>;

// The weights of one step: a line of three taps, for 16 channels and a tile's outputs.
// Steps are ordered by tile of outputs, frame, slab, half of the slab and line.
struct StepWeights { Chunk chunks[3][2][OUTPUTS]; };

// A lane's sums are two columns of every eight. The outputs are dealt to the columns so that these
// are runs of neighbours, which one access stores.
constexpr int RUN = min(OUTPUTS / 4, 8);
constexpr int output_of_column(int column) {
  const int within = column % (4 * RUN);
  return column - within + within % 8 / 2 * RUN + within / 8 * 2 + within % 2;
}
