// Lays out a convolution's weights as `causal_conv` streams them, and its bias and norm in fp32.
// A thread takes one chunk. Neighbours take neighbouring taps, which `nn.Conv3d` stores together.
#include "convolution.cuh"

KERNEL void pack_weights(const Arguments a) {
  const u32 index = block_index() * THREADS + thread_index();
  const u32 taps = 9 * a.taps, columns = a.output_tiles * OUTPUTS;
  const u32 tap = index % taps, column = index / taps % columns, chunk = index / taps / columns;
  const int output = output_of_column(column);
  wait_for_predecessor();
  release_successor();
  if (index < columns) {
    const bool exists = index < a.outputs;
    const auto read = [&](const Real* from) { return to_float(load(from)); };
    store(a.biases + index, exists && a.has_bias ? read(a.bias + index * a.bias_stride) : 0.f);
    const Real* norm_weight = a.norm_weight + index * a.norm_weight_stride;
    store(a.scales + index, exists && a.has_norm ? read(norm_weight) * a.norm_factor : 1.f);
  }
  if (chunk >= 2 * a.halves * a.slabs) return;

  const Real* from = a.weight + output * a.strides[0] + tap / 9 * a.strides[2] +
                     tap / 3 % 3 * a.strides[3] + tap % 3 * a.strides[4];
  Chunk packed{};
  FOR(i, CHUNK) {
    const int channel = chunk * CHUNK + i;
    if (output < a.outputs && channel < a.channels)
      packed[i / 2] |= u32(load(from + channel * a.strides[1]).bits) << i % 2 * 16;
  }
  const i64 half = (column / OUTPUTS * a.taps + tap / 9) * a.slabs * a.halves + chunk / 2;
  StepWeights* step = reinterpret_cast<StepWeights*>(a.packed) + 3 * half + tap / 3 % 3;
  store(&step->chunks[tap % 3][chunk % 2][column % OUTPUTS], packed);
}
