// Tokens times a weight on the byte grid. A block takes `block_rows` rows, TOKENS tokens and
// `split_steps` steps. If that splits the columns, `sum_splits` finishes the job.
#include "grid_tile.cuh"

struct Place { int split, first_token, tokens, first_row, rows; };

// All that the results need waits here, since the largest tile has no register to spare.
struct Shared {
  TileMemory tile;
  Place place;
  float factors[TOKENS], row_scales[ROWS], bias[ROWS];

  // Calls `write(token, total)` for this thread's share of a row's tokens.
  template <class Write>
  INLINE void for_each_token(int row, int tokens, Write write) const {
    constexpr int AT_ONCE = THREADS / ROWS, BATCH = min(cdiv(TOKENS, AT_ONCE), 8);
    ROLLED for (int first = u32(thread_index()) / ROWS; first < tokens; first += BATCH * AT_ONCE) {
      float totals[BATCH];
      FOR(i, BATCH) {
        const int token = min(first + i * AT_ONCE, tokens - 1);
        totals[i] = tile.total(token, row) * (row_scales[row] * factors[token]);
      }
      FOR(i, BATCH) if (first + i * AT_ONCE < tokens) write(first + i * AT_ONCE, totals[i]);
    }
  }
};

INLINE void write_results(const Arguments& a, const Shared& shared) {
  const Place place = shared.place;
  const int own_row = u32(thread_index()) % ROWS, row = place.first_row + own_row;
  if (own_row >= place.rows) return;
  if (a.splits > 1) {
    float* partials = a.partials + (place.split * a.tokens + place.first_token) * a.rows + row;
    shared.for_each_token(own_row, place.tokens, [&](int token, float total) {
      store(partials + token * a.rows, total);
    });
  } else {
    Real* out = a.out + row * a.out_stride;
    shared.for_each_token(own_row, place.tokens, [&](int token, float total) {
      total += shared.bias[own_row];
      store_floats<1>(out + locate(place.first_token + token, a.sizes, a.out_strides), &total);
    });
  }
}

KERNEL void grid_product(const Arguments a) {
  static_assert(THREADS % ROWS == 0 && TOKENS <= THREADS);
  auto& shared = shared_memory<Shared>();
  // Blocks that read the same lines of indices are neighbours, and so run at the same time.
  const u32 splits = a.splits, across = cdiv(int(a.tokens), TOKENS);
  const u32 split = block_index() % splits, index = block_index() / splits;
  const int first_token = index % across * TOKENS, first_row = index / across * int(a.block_rows);
  const int tokens = min(int(a.tokens) - first_token, TOKENS);
  const int steps = cdiv(int(a.padded_width), STEP_WORDS * WORD_COLUMNS);
  const int first_step = split * int(a.split_steps);
  const Tile tile{
      PackedRows(a, first_row),
      reinterpret_cast<const Words<4>*>(a.rotated) + i64(first_token / 8) * steps * STEP_VECTORS,
      min(int(a.rows) - first_row, int(a.block_rows)),
      cdiv(tokens, 8),
      first_step,
      min(first_step + int(a.split_steps), steps)};

  // `rotate_input` released this kernel after its own wait, so the layer can be read early.
  const int row = first_row + min(thread_index(), tile.rows - 1);
  const auto bias = static_cast<const Real*>(a.bias);
  const float scale = load(a.row_scales + row);
  const Real addend = bias ? load(bias + row * a.bias_stride) : Real{};
  const bool is_on_grid = tile.fill_tables(shared.tile, a.codebooks);
  if (thread_index() < ROWS)
    shared.row_scales[thread_index()] = scale, shared.bias[thread_index()] = to_float(addend);
  if (thread_index() == 0) shared.place = {int(split), first_token, tokens, first_row, tile.rows};
  wait_for_predecessor();
  release_successor();
  if (thread_index() < tokens)
    start_copy(shared.factors + thread_index(), a.factors + first_token + thread_index());
  tile.multiply(shared.tile, is_on_grid);

  write_results(a, shared);
}
