// The entry of a merged launch, which merging.py describes. The kernel's source follows this file
// and becomes the function `run_part`, which each block calls with the arguments of its own part.
struct Arguments { Part parts[MERGED_PARTS]; };

INLINE void run_part(const Part& a);

KERNEL void MERGED_KERNEL(const Arguments all) {
  int own = 0;
  FOR(i, MERGED_PARTS - 1) own += block_index() >= int(all.parts[i + 1].first_block);
  run_part(all.parts[own]);
}

using OwnPart = const Part&;
#undef KERNEL
#define KERNEL INLINE
#define Arguments OwnPart
#define block_index() (block_index() - int(a.first_block))
#define block_count() int(a.block_total)
