// Flat weights from codebooks, indices and scales. A warp takes JOB weights at a time.
#include "codebooks.cuh"

KERNEL void decode(const Arguments a) {
  constexpr int VECTORS = JOB / D_SUB / 32, AHEAD = 2;
  auto& codebooks = shared_memory<SharedCodebooks>();
  const i64 warps = i64(block_count()) * WARPS, step = DENSE ? 1 : a.index_step;
  i64 job = i64(block_index()) * WARPS + warp_index();

  struct {
    u32 indices[VECTORS][STAGES];
    Half scale;
  } next;
  const auto fetch = [&](i64 job) {
    if (job >= a.jobs) return;
    const u8* first = a.indices + (job * VECTORS * 32 + lane_index()) * step;
    FOR(v, VECTORS) FOR(stage, STAGES) {
      next.indices[v][stage] = load(first + stage * a.stage_step + v * 32 * step);
    }
    next.scale = load(a.scales + job / (GROUP / JOB) * a.scale_step);
  };
  const auto prefetch_job = [&](i64 job) {
    const int stage = lane_index() / VECTORS, v = lane_index() % VECTORS;
    if (DENSE && job < a.jobs && stage < STAGES)
      prefetch(a.indices + stage * a.stage_step + (job * VECTORS + v) * 32);
  };

  FOR(ahead, AHEAD) prefetch_job(job + ahead * warps);
  wait_for_predecessor();
  release_successor();
  fetch(job);
  codebooks.fill([&](int entry) {
    const Half* first = a.codebooks + entry / ENTRIES * a.codebook_steps[0] +
                        entry % ENTRIES * a.codebook_steps[1];
    if constexpr (DENSE) return load_as<Entry>(first);
    Entry words{};
    FOR(j, D_SUB) words[j / 2] |= u32(load(first + j * a.codebook_steps[2]).bits) << j % 2 * 16;
    return words;
  });
  sync_block();

  ROLLED for (; job < a.jobs; job += warps) {
    const auto now = next;
    fetch(job + warps);
    prefetch_job(job + AHEAD * warps);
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
      const i64 first = job * JOB + (v * 32 + lane_index()) * D_SUB;
      Entry words;
      FOR(j, 4) words[j] = pack(Half{}, values[2 * j], values[2 * j + 1]);
      if constexpr (DENSE) store_once<true>(reinterpret_cast<Entry*>(a.out + first), words);
      else FOR(j, D_SUB) store_floats<1>(a.out + (first + j) * a.out_step, values + j);
    }
  }
}
