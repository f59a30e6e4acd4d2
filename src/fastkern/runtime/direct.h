// The twins of `tabulate` and `launch_from_python` in direct.py. Only launcher.cpp includes this.

bool is_plain_matrix(c10::TensorImpl& matrix, c10::TensorImpl& first) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet lazy{Key::Conjugate, Key::Negative, Key::ZeroTensor,
                                     Key::Functionalize, Key::Python};
  return !matrix.key_set().has_any(lazy) && matrix.dim() == 2 && matrix.size(1) == first.size(1) &&
         matrix.dtype() == first.dtype() && matrix.device() == first.device();
}

PyObject* tabulate(PyObject*, PyObject* list) try {
  if (!PyList_CheckExact(list) && !PyTuple_CheckExact(list)) Py_RETURN_NONE;
  const Arguments matrices(PySequence_Fast_ITEMS(list), PySequence_Fast_GET_SIZE(list));
  if (matrices.empty() || !std::ranges::all_of(matrices, is_plain_tensor)) Py_RETURN_NONE;
  if (need_of(matrices) != Need::kNothing) Py_RETURN_NONE;
  c10::TensorImpl& first = *impl_of(matrices[0]);
  const long long size = first.itemsize(), row_bytes = size * first.size(1);
  long long rows = 0, bits = row_bytes | kMaxAlignment;
  std::vector<std::array<int64_t, 4>> entries;
  Call call;
  for (PyObject* value : matrices) {
    c10::TensorImpl& matrix = *impl_of(value);
    if (!is_plain_matrix(matrix, first) || describe_tensor(call, 1, matrix) < 0) Py_RETURN_NONE;
    const int64_t address = call.addresses[1], down = matrix.stride(0) * size;
    if (address % size || __builtin_add_overflow(rows, matrix.size(0), &rows)) Py_RETURN_NONE;
    entries.push_back({address, down, matrix.stride(1), rows});
    bits |= address | down | (matrix.stride(1) == 1 ? 0 : size);
  }
  const Py_ssize_t length = entries.size() * sizeof(entries[0]);
  return Py_BuildValue("LLLy#", rows, row_bytes, bits & -bits, entries.data(), length);
} catch (const std::exception&) {
  Py_RETURN_NONE;
}

PyObject* launch(PyObject*, PyObject* args) {
  Launch kernel{.grid = {1, 1, 1}};
  long long context;
  int device;
  char* block;
  Py_ssize_t length;
  if (!PyArg_ParseTuple(args, "LLLLiLy#", &context, &kernel.function, &kernel.threads,
                        &kernel.start_early, &device, &kernel.grid[0], &block, &length))
    return nullptr;
  std::vector<void*> parameters;
  for (Py_ssize_t at = 0; at < length; at += sizeof(int64_t)) parameters.push_back(block + at);
  const auto start_it = [&](CUstream stream) { return start(kernel, parameters.data(), stream); };
  if (!on_current_stream(reinterpret_cast<CUcontext>(context), device, start_it)) return nullptr;
  Py_RETURN_NONE;
}
