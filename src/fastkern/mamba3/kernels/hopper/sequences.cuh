// Where a sequence's tokens lie, and which slots of scratch memory its chunks take, as in
// sequences.py.
#pragma once

constexpr int TOKENS = 64 / RANK;

// Shows the compiler that a warp's lanes agree, so that it can use the warp's own registers.
INLINE int uniform(int value) { return shuffle_word(value, 0); }

struct Sequence {
  i64 first_token;
  int count, first_slot;

  // They are in bounds for any offsets.
  INLINE Sequence(const Arguments& a, int index) {
    const int length = a.length;
    first_token = i64(index) * length, count = length, first_slot = index * cdiv(length, TOKENS);
    if (a.offset_stride) {
      const i32* offsets = a.offsets + index * a.offset_stride;
      const int start = min(max(uniform(load(offsets)), 0), length);
      count = min(max(uniform(load(offsets + a.offset_stride)), start), length) - start;
      first_token = start, first_slot = start / TOKENS + index;
    }
  }
};

struct Chunk {
  i64 first_token;
  int sequence;
  // Its sequence's tokens from the first on: at most 0 if the slot is unused.
  int left;

  INLINE Chunk(const Arguments& a, int slot) {
    sequence = a.offset_stride ? 0 : slot / cdiv(int(a.length), TOKENS);
    for (int last = a.offset_stride ? a.sequences - 1 : 0; sequence < last;) {
      const int middle = (sequence + last + 1) / 2;
      if (Sequence(a, middle).first_slot <= slot) sequence = middle;
      else last = middle - 1;
    }
    sequence = uniform(sequence);
    const Sequence whole(a, sequence);
    const int done = (slot - whole.first_slot) * TOKENS;
    first_token = whole.first_token + done, left = done < 0 ? 0 : whole.count - done;
  }
};
