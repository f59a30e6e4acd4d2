"""Each family's inputs, float64 truths and peers. asv and `compare` both read them."""
