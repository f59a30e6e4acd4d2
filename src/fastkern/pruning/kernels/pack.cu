// Copies the rows of a table of matrices into one, UNIT bytes at a time, and writes their offsets.

// As `direct.ENTRY` lays them out.
enum { ADDRESS, ROW_BYTES, COLUMN_STRIDE, END_ROW, FIELDS };

template <int BYTES> struct Access : Words<BYTES / 4> {};
template <> struct Access<2> { u16 bits; };
template <> struct Access<1> { u8 bits; };
using Unit = Access<UNIT>;
constexpr int PER_THREAD = PER_BLOCK / THREADS;

KERNEL void pack(const Arguments a) {
  const auto field = [&](int sequence, int which) { return a.table[FIELDS * sequence + which]; };
  const u64 units = (a.end_row - a.first_row) * a.row_units;
  const u64 first = u64(block_index()) * PER_BLOCK + thread_index();
  const Unit* sources[PER_THREAD];
  FOR(i, PER_THREAD) {
    const u64 index = first + i * THREADS;
    if (index >= units) continue;
    const i64 row = a.first_row + index / a.row_units, column = index % a.row_units;
    int sequence = 0;
    for (int last = a.sequences - 1; sequence < last;) {
      const int middle = (sequence + last) / 2;
      if (row < field(middle, END_ROW)) last = middle;
      else sequence = middle + 1;
    }
    const i64 down = row - (sequence ? field(sequence - 1, END_ROW) : a.first_row);
    const i64 address = field(sequence, ADDRESS) + down * field(sequence, ROW_BYTES);
    sources[i] = reinterpret_cast<const Unit*>(address) + column * field(sequence, COLUMN_STRIDE);
  }

  wait_for_predecessor();
  release_successor();
  Unit values[PER_THREAD];
  FOR(i, PER_THREAD) if (first + i * THREADS < units) values[i] = load(sources[i]);
  Unit* out = reinterpret_cast<Unit*>(a.out) + a.first_row * a.row_units + first;
  FOR(i, PER_THREAD) if (first + i * THREADS < units) store(out + i * THREADS, values[i]);
  if (block_index() > 0) return;
  if (a.is_first && thread_index() == 0) store(a.offsets, 0);
  for (int i = thread_index(); i < a.sequences; i += THREADS)
    store<int>(a.offsets + i + 1, field(i, END_ROW));
}
