// Flat weights from codebooks, indices and scales. A warp takes TILE weights at a time.
#include "codebooks.cuh"

KERNEL void decode(const Arguments a) {
  constexpr int VECTORS = TILE / D_SUB / 32, AHEAD = 2;
  auto& codebooks = shared_memory<SharedCodebooks>();
  const i64 warps = i64(block_count()) * WARPS, stride = DENSE ? 1 : a.index_stride;
  i64 tile = i64(block_index()) * WARPS + warp_index();

  struct {
    u32 indices[VECTORS][STAGES];
    Half scale;
  } next;
  const auto fetch = [&](i64 tile) {
    if (tile >= a.tiles) return;
    const u8* first = a.indices + (tile * VECTORS * 32 + lane_index()) * stride;
    FOR(v, VECTORS) FOR(stage, STAGES) {
      next.indices[v][stage] = load(first + stage * a.stage_stride + v * 32 * stride);
    }
    next.scale = load(a.scales + tile / (GROUP / TILE) * a.scale_stride);
  };
  const auto prefetch_tile = [&](i64 tile) {
    const int stage = lane_index() / VECTORS, v = lane_index() % VECTORS;
    if (DENSE && tile < a.tiles && stage < STAGES)
      prefetch(a.indices + stage * a.stage_stride + (tile * VECTORS + v) * 32);
  };

  FOR(ahead, AHEAD) prefetch_tile(tile + ahead * warps);
  wait_for_predecessor();
  release_successor();
  fetch(tile);
  codebooks.fill([&](int entry) {
    const Half* first = a.codebooks + entry / ENTRIES * a.codebook_strides[0] +
                        entry % ENTRIES * a.codebook_strides[1];
    if constexpr (DENSE) return load_as<Entry>(first);
    Entry words{};
    FOR(j, D_SUB) words[j / 2] |= u32(load(first + j * a.codebook_strides[2]).bits) << j % 2 * 16;
    return words;
  });
  sync_block();

  ROLLED for (; tile < a.tiles; tile += warps) {
    const auto now = next;
    fetch(tile + warps);
    prefetch_tile(tile + AHEAD * warps);
    FOR(v, VECTORS) {
      float values[D_SUB];
      FOR(stage, STAGES) {
        const Entry entry = codebooks.entry(stage, now.indices[v][stage], 0);
        FOR(j, D_SUB) {
          const float term = half_of<Half>(entry[j / 2], j % 2);
          values[j] = stage ? values[j] + term : term;
        }
      }
      FOR(j, D_SUB) values[j] *= to_float(now.scale);
      const i64 first = tile * TILE + (v * 32 + lane_index()) * D_SUB;
      Entry words;
      FOR(j, 4) words[j] = pack(Half{}, values[2 * j], values[2 * j + 1]);
      if constexpr (DENSE) store_once<true>(reinterpret_cast<Entry*>(a.out + first), words);
      else FOR(j, D_SUB) store_floats<1>(a.out + (first + j) * a.out_stride, values + j);
    }
  }
}
