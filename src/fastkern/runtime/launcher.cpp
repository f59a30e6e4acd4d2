// The hot path of a call: read the tensors, find their program, allocate, launch.
// launcher.py states the contract and program.py the layout of a program.
//
// Tensors are read through c10's inline accessors. DLPack does not show whether a tensor needs a
// gradient or whether a mode is active, and asking through Python costs 0.6 us a call.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/dlpack.h>
#include <c10/core/GradMode.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <cuda.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <span>
#include <vector>

#ifdef Py_GIL_DISABLED
#error "the cache of programs relies on the GIL"
#endif

namespace {

constexpr size_t kMaxArguments = 32, kMaxOutputs = 16, kMaxKeyWords = 512, kMaxParameters = 512;
constexpr int64_t kMaxAlignment = 16, kScratchSlot = kMaxArguments;
constexpr int kWays = 4;
enum KeyTag : uint64_t { kNone, kBool, kInt, kFloat, kTensor, kDistance };
enum ProgramField { kContext, kWords, kOutputs, kScratch, kProgramFields };

using Arguments = std::span<PyObject* const>;

struct Launch {
  struct Parameter { int64_t slot, value; };
  int64_t function, grid[3], threads, shared_bytes, start_early, parameter_count;

  const Parameter* parameters() const { return reinterpret_cast<const Parameter*>(this + 1); }
  const Launch* next() const {
    return reinterpret_cast<const Launch*>(parameters() + parameter_count);
  }
};

struct Call {
  uint64_t key[kMaxKeyWords];
  size_t key_words = 0;
  uint64_t hash = 0;
  int64_t addresses[kScratchSlot + kMaxOutputs];
  uint32_t written = 0;
  c10::Device device{c10::kCPU};

  void add(uint64_t word) {
    if (key_words < kMaxKeyWords) key[key_words] = word;
    key_words++;
    hash = (hash ^ hash >> 29 ^ word) * 0x9E3779B97F4A7C15u;
  }
};

struct Entry {
  uint64_t hash;
  PyObject *key, *program;
  CUcontext context;
};

struct Launcher {
  PyObject_HEAD
  vectorcallfunc vectorcall;
  PyObject *route, *differentiate;
  // Sets of slots, as bits.
  uint32_t written, routed;
  Entry* entries;
  size_t sets;
  Py_ssize_t used;
};

struct {
  PyObject *settings, *tensor_type, *parameter_type, *forward_ad, *dual_level_name, *current_device;
  DLPackCurrentWorkStream current_stream;
} pytorch;

struct {
  PyObject* check;
  decltype(&cuLaunchKernelEx) launch;
  decltype(&cuCtxGetCurrent) get_context;
  CUresult (*get_device)(CUdevice*);
  decltype(&cuCtxPushCurrent) push_context;
  decltype(&cuCtxPopCurrent) pop_context;
} driver;

// The start of PyTorch's THPVariable, whose header takes ten times as long to compile as this
// whole file. `configure` verifies the layout.
c10::TensorImpl* impl_of(PyObject* tensor) {
  struct Head { PyObject_HEAD c10::TensorImpl* impl; };
  return reinterpret_cast<Head*>(tensor)->impl;
}

bool is_plain_tensor(PyObject* value) {
  auto* type = reinterpret_cast<PyObject*>(Py_TYPE(value));
  return type == pytorch.tensor_type || type == pytorch.parameter_type;
}

enum class Need { kNothing, kGradient, kDispatcher };

// As in routing.py, less what shows in a tensor's dispatch keys: those are in the key.
Need need_of(Arguments arguments) {
  const auto included = c10::impl::tls_local_dispatch_key_set().included_;
  if (!(included - c10::default_included_set).empty() || at::impl::torch_function_mode_enabled())
    return Need::kDispatcher;
  PyObject* dual_level = PyDict_GetItem(pytorch.forward_ad, pytorch.dual_level_name);
  if (!dual_level || PyLong_AsLong(dual_level) >= 0) return Need::kDispatcher;
  Need need = Need::kNothing;
  for (PyObject* value : arguments) {
    if (is_plain_tensor(value)) {
      if (impl_of(value)->requires_grad() && c10::GradMode::is_enabled()) need = Need::kGradient;
    } else if (PyObject_TypeCheck(value, reinterpret_cast<PyTypeObject*>(pytorch.tensor_type))) {
      return Need::kDispatcher;
    }
  }
  return need;
}

// Returns the tensor's span in bytes, or -1 if its storage is too short for it.
int64_t describe_tensor(Call& call, size_t slot, c10::TensorImpl& tensor) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  int64_t last = 0;
  for (size_t axis = 0; axis < sizes.size(); axis++) last += (sizes[axis] - 1) * strides[axis];
  const int64_t item = tensor.itemsize(), span = tensor.is_empty() ? 0 : (last + 1) * item;
  if (span && tensor.storage_offset() * item + span > int64_t(tensor.storage().nbytes())) return -1;
  // Asking for it as mutable gives a copy-on-write tensor memory of its own.
  const int64_t address = call.addresses[slot] =
      reinterpret_cast<int64_t>(call.written >> slot & 1 ? tensor.mutable_data() : tensor.data());
  call.device = tensor.device();
  call.add(kTensor | uint64_t(tensor.dtype().toScalarType()) << 8 | address % kMaxAlignment << 16 |
           uint64_t(uint8_t(call.device.index())) << 24 | sizes.size() << 32);
  call.add(tensor.key_set().raw_repr());
  for (size_t axis = 0; axis < sizes.size(); axis++) call.add(sizes[axis]), call.add(strides[axis]);
  return span;
}

// Adds the distance from each written tensor to any other within its span.
void describe_overlaps(Call& call, std::span<const int64_t> spans) {
  for (uint32_t left = call.written; left; left &= left - 1) {
    const size_t target = std::countr_zero(left);
    for (size_t slot = 0; target < spans.size() && spans[target] && slot < spans.size(); slot++) {
      const int64_t distance = call.addresses[slot] - call.addresses[target];
      if (slot != target && -spans[slot] < distance && distance < spans[target])
        call.add(kDistance | target << 8 | slot << 16), call.add(distance);
    }
  }
}

// Fills `call`. Returns false, with no error set, for arguments that no key can describe.
bool describe(const Launcher* self, Call& call, Arguments arguments) try {
  if (arguments.empty() || arguments.size() > kMaxArguments) return false;
  int64_t spans[kMaxArguments];
  call.written = self->written;
  for (size_t slot = 0; slot < arguments.size(); slot++) {
    PyObject* value = arguments[slot];
    call.addresses[slot] = spans[slot] = 0;
    if (value == Py_None) {
      call.add(kNone);
    } else if (PyObject_TypeCheck(value, reinterpret_cast<PyTypeObject*>(pytorch.tensor_type))) {
      spans[slot] = describe_tensor(call, slot, *impl_of(value));
      if (spans[slot] < 0) return false;
    } else if (call.written >> slot & 1) {
      return false;
    } else if (PyFloat_Check(value)) {
      call.add(kFloat), call.add(std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(value)));
    } else if (PyLong_Check(value)) {
      int overflow;
      call.add(PyBool_Check(value) ? kBool : kInt);
      call.add(PyLong_AsLongLongAndOverflow(value, &overflow));
      if (overflow) return false;
    } else {
      return false;
    }
  }
  describe_overlaps(call, std::span(spans, arguments.size()));
  return call.key_words <= kMaxKeyWords;
} catch (const std::exception&) {
  return false;  // A sparse or nested tensor, or one without data. Python explains which.
}

Entry* set_of(Launcher* self, const Call& call) {
  return self->entries + ((call.hash >> 32) * self->sets >> 32) * kWays;
}

Entry* find(Launcher* self, const Call& call) {
  const Py_ssize_t size = call.key_words * sizeof(uint64_t);
  for (Entry& entry : std::span(set_of(self, call), kWays))
    if (entry.key && entry.hash == call.hash && PyBytes_GET_SIZE(entry.key) == size &&
        memcmp(PyBytes_AS_STRING(entry.key), call.key, size) == 0)
      return &entry;
  return nullptr;
}

// `pair` holds the allocator for the current device, then the one for any.
PyObject* allocate(PyObject* pair, Call& call, int64_t slot) {
  // PyTorch's current device can differ from the driver's, so ask PyTorch.
  PyObject* current = PyObject_CallNoArgs(pytorch.current_device);
  if (!current) return nullptr;
  const bool is_elsewhere = PyLong_AsLong(current) != call.device.index();
  Py_DECREF(current);
  PyObject* tensor = PyObject_CallNoArgs(PyTuple_GET_ITEM(pair, is_elsewhere));
  if (tensor) call.addresses[slot] = reinterpret_cast<int64_t>(impl_of(tensor)->mutable_data());
  return tensor;
}

// Returns a tensor, or a tuple of several.
PyObject* allocate_outputs(PyObject* pairs, Call& call) {
  const Py_ssize_t count = PyTuple_GET_SIZE(pairs);
  if (count == 1) return allocate(PyTuple_GET_ITEM(pairs, 0), call, 0);
  PyObject* outputs = PyTuple_New(count);
  for (Py_ssize_t i = 0; outputs && i < count; i++) {
    PyObject* tensor = allocate(PyTuple_GET_ITEM(pairs, i), call, i ? kScratchSlot + i : 0);
    if (tensor) PyTuple_SET_ITEM(outputs, i, tensor);
    else Py_CLEAR(outputs);
  }
  return outputs;
}

void bump_versions(uint32_t written, Arguments arguments) {
  for (; written; written &= written - 1) {
    const size_t slot = std::countr_zero(written);
    if (slot >= arguments.size() || arguments[slot] == Py_None) continue;
    c10::TensorImpl* tensor = impl_of(arguments[slot]);
    if (tensor->version_counter().enabled()) tensor->bump_version();
  }
}

CUresult start(const Launch& launch, void** parameters, CUstream stream) {
  CUlaunchAttribute early{};
  early.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  early.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config{
      unsigned(launch.grid[0]), unsigned(launch.grid[1]), unsigned(launch.grid[2]),
      unsigned(launch.threads), 1, 1, unsigned(launch.shared_bytes), stream,
      &early, unsigned(launch.start_early)};
  return driver.launch(&config, reinterpret_cast<CUfunction>(launch.function), parameters, nullptr);
}

CUresult launch_one(const Launch& launch, const int64_t* addresses, CUstream stream) {
  int64_t values[kMaxParameters];
  void* parameters[kMaxParameters];
  for (int64_t i = 0; i < launch.parameter_count; i++) {
    const auto [slot, value] = launch.parameters()[i];
    values[i] = value + (slot < 0 ? 0 : addresses[slot]);
    parameters[i] = &values[i];
  }
  return start(launch, parameters, stream);
}

std::pair<const Launch*, const Launch*> launches_of(PyObject* program) {
  PyObject* words = PyTuple_GET_ITEM(program, kWords);
  const char* first = PyBytes_AS_STRING(words);
  return {reinterpret_cast<const Launch*>(first),
          reinterpret_cast<const Launch*>(first + PyBytes_GET_SIZE(words))};
}

// Calls `launches(stream)` in the caller's context if that is the device's, as a green context may
// be, and otherwise in `primary`. Returns false with an error set if anything fails.
bool on_current_stream(CUcontext primary, int device, auto launches) {
  void* stream;
  if (pytorch.current_stream(device < 0 ? kDLCPU : kDLCUDA, device, &stream) != 0) return false;
  CUresult status;
  // A launch blocks while the queue is full, perhaps until another thread has done its part.
  Py_BEGIN_ALLOW_THREADS
  CUcontext current = nullptr;
  status = driver.get_context(&current);
  CUdevice own;
  const bool switching = current != primary &&
                         (!current || driver.get_device(&own) != CUDA_SUCCESS || own != device);
  if (status == CUDA_SUCCESS && switching) status = driver.push_context(primary);
  if (status == CUDA_SUCCESS) {
    status = launches(static_cast<CUstream>(stream));
    if (switching) driver.pop_context(&current);
  }
  Py_END_ALLOW_THREADS
  if (status != CUDA_SUCCESS)
    Py_XDECREF(PyObject_CallFunction(driver.check, "si", "a kernel launch", int(status)));
  return status == CUDA_SUCCESS;
}

// Takes the entry by value and holds its program: another thread may evict it meanwhile.
PyObject* run(Entry entry, Call& call, Arguments arguments) {
  Py_INCREF(entry.program);
  PyObject* const* fields = PySequence_Fast_ITEMS(entry.program);
  PyObject* out =
      arguments[0] == Py_None ? allocate_outputs(fields[kOutputs], call) : Py_NewRef(arguments[0]);
  PyObject* scratch = nullptr;
  if (out && fields[kScratch] != Py_None) {
    scratch = allocate(fields[kScratch], call, kScratchSlot);
    if (!scratch) Py_CLEAR(out);
  }
  if (out) bump_versions(call.written, arguments);
  const auto launch_all = [&](CUstream stream) {
    CUresult status = CUDA_SUCCESS;
    for (auto [next, end] = launches_of(entry.program); !status && next < end; next = next->next())
      status = launch_one(*next, call.addresses, stream);
    return status;
  };
  if (out && !on_current_stream(entry.context, call.device.index(), launch_all)) Py_CLEAR(out);
  // The allocator reuses it only for later work on the same stream.
  Py_XDECREF(scratch);
  Py_DECREF(entry.program);
  return out;
}

bool gives_any(uint32_t slots, Arguments arguments) {
  for (; slots; slots &= slots - 1) {
    const size_t slot = std::countr_zero(slots);
    if (slot < arguments.size() && arguments[slot] != Py_None) return true;
  }
  return false;
}

PyObject* launcher_call(PyObject* object, PyObject* const* args, size_t flags, PyObject* keywords) {
  auto* self = reinterpret_cast<Launcher*>(object);
  const Arguments arguments(args, PyVectorcall_NARGS(flags));
  const Need need =
      keywords || gives_any(self->routed, arguments) ? Need::kDispatcher : need_of(arguments);
  Call call;
  if (need != Need::kDispatcher && describe(self, call, arguments)) {
    Entry* entry = find(self, call);
    if (entry && need == Need::kNothing) return run(*entry, call, arguments);
    if (entry && args[0] == Py_None)
      return PyObject_Vectorcall(self->differentiate, args + 1, arguments.size() - 1, nullptr);
  }
  return PyObject_Vectorcall(self->route, args, flags, keywords);
}

PyObject* launcher_replay(Launcher* self, PyObject* const* args, Py_ssize_t count) {
  const Arguments arguments(args, count);
  Call call;
  Entry* entry = describe(self, call, arguments) ? find(self, call) : nullptr;
  return entry ? run(*entry, call, arguments) : Py_NewRef(Py_None);
}

bool is_pair(PyObject* value) { return PyTuple_Check(value) && PyTuple_GET_SIZE(value) == 2; }

bool is_well_formed(PyObject* program, Arguments arguments) {
  if (!PyTuple_Check(program) || PyTuple_GET_SIZE(program) != kProgramFields) return false;
  PyObject* const* fields = PySequence_Fast_ITEMS(program);
  if (!PyBytes_Check(fields[kWords]) || !PyTuple_Check(fields[kOutputs])) return false;
  const Arguments outputs(PySequence_Fast_ITEMS(fields[kOutputs]), Py_SIZE(fields[kOutputs]));
  const bool has_scratch = fields[kScratch] != Py_None;
  if (outputs.empty() || outputs.size() > (arguments[0] == Py_None ? kMaxOutputs : 1) ||
      !std::ranges::all_of(outputs, is_pair) || (has_scratch && !is_pair(fields[kScratch])))
    return false;
  const auto exists = [&](int64_t slot) {
    if (slot < kScratchSlot) return slot < std::ssize(arguments);
    return slot == kScratchSlot ? has_scratch : slot - kScratchSlot < std::ssize(outputs);
  };
  for (auto [launch, end] = launches_of(program); launch < end; launch = launch->next()) {
    if (launch + 1 > end || uint64_t(launch->parameter_count) > kMaxParameters ||
        launch->next() > end)
      return false;
    for (const auto& parameter : std::span(launch->parameters(), launch->parameter_count))
      if (!exists(parameter.slot)) return false;
  }
  return true;
}

PyObject* launcher_record(Launcher* self, PyObject* const* args, Py_ssize_t count) {
  Call call;
  if (count < 2 || !is_well_formed(args[0], Arguments(args + 1, count - 1)))
    return PyErr_Format(PyExc_ValueError, "record takes a well-formed program, out and the inputs");
  const Arguments arguments(args + 1, count - 1);
  if (!describe(self, call, arguments))
    return PyErr_Format(PyExc_ValueError, "expected at most %zu dense tensors and 64-bit numbers, "
                        "with fewer than %zu axes in all", kMaxArguments, kMaxKeyWords / 2);
  auto context = static_cast<CUcontext>(PyLong_AsVoidPtr(PyTuple_GET_ITEM(args[0], kContext)));
  if (PyErr_Occurred()) return nullptr;
  Entry entry{call.hash, nullptr, args[0], context};
  if (!find(self, call)) {
    entry.key = PyBytes_FromStringAndSize(reinterpret_cast<char*>(call.key),
                                          call.key_words * sizeof(uint64_t));
    if (!entry.key) return nullptr;
    Entry *set = set_of(self, call), oldest = set[kWays - 1];
    std::shift_right(set, set + kWays, 1);
    set[0] = entry;
    Py_INCREF(entry.program);
    self->used += oldest.key == nullptr;
    Py_XDECREF(oldest.key);
    Py_XDECREF(oldest.program);
  }
  return run(entry, call, arguments);
}

PyObject* launcher_new(PyTypeObject* type, PyObject* args, PyObject*) {
  PyObject *route, *differentiate;
  unsigned written, routed;
  int capacity;
  if (!PyArg_ParseTuple(args, "(OOII)i", &route, &differentiate, &written, &routed, &capacity))
    return nullptr;
  if (!pytorch.settings) return PyErr_Format(PyExc_RuntimeError, "call configure first");
  if (capacity < kWays)
    return PyErr_Format(PyExc_ValueError, "capacity must be at least %d, got %d", kWays, capacity);
  auto* self = reinterpret_cast<Launcher*>(type->tp_alloc(type, 0));
  if (!self) return nullptr;
  self->vectorcall = launcher_call;
  self->route = Py_NewRef(route);
  self->differentiate = Py_NewRef(differentiate);
  self->written = written | 1;
  self->routed = routed;
  self->entries = static_cast<Entry*>(PyMem_Calloc(capacity, sizeof(Entry)));
  if (!self->entries) {
    Py_DECREF(self);
    return PyErr_NoMemory();
  }
  self->sets = capacity / kWays;
  return reinterpret_cast<PyObject*>(self);
}

void launcher_dealloc(PyObject* object) {
  auto* self = reinterpret_cast<Launcher*>(object);
  for (Entry& entry : std::span(self->entries, self->sets * kWays)) {
    Py_XDECREF(entry.key);
    Py_XDECREF(entry.program);
  }
  PyMem_Free(self->entries);
  Py_DECREF(self->route);
  Py_DECREF(self->differentiate);
  Py_TYPE(self)->tp_free(self);
}

PyObject* configure(PyObject*, PyObject* args) {
  PyObject *sample, *capsule;
  unsigned long long sample_impl, launch, get_context, get_device, push_context, pop_context;
  if (!PyArg_ParseTuple(args, "OK(OO)OO!OOKKKKK", &sample, &sample_impl, &pytorch.tensor_type,
                        &pytorch.parameter_type, &capsule, &PyDict_Type, &pytorch.forward_ad,
                        &pytorch.current_device, &driver.check, &launch, &get_context,
                        &get_device, &push_context, &pop_context))
    return nullptr;
  if (!is_plain_tensor(sample) || reinterpret_cast<uintptr_t>(impl_of(sample)) != sample_impl)
    return PyErr_Format(PyExc_RuntimeError, "this PyTorch lays out its tensors in an unknown way");
  auto* exchange =
      static_cast<DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  pytorch.dual_level_name = PyUnicode_InternFromString("_current_level");
  if (!exchange || !pytorch.dual_level_name) return nullptr;
  pytorch.current_stream = exchange->current_work_stream;
  driver.launch = reinterpret_cast<decltype(driver.launch)>(launch);
  driver.get_context = reinterpret_cast<decltype(driver.get_context)>(get_context);
  driver.get_device = reinterpret_cast<decltype(driver.get_device)>(get_device);
  driver.push_context = reinterpret_cast<decltype(driver.push_context)>(push_context);
  driver.pop_context = reinterpret_cast<decltype(driver.pop_context)>(pop_context);
  // The tuple keeps all the borrowed objects above alive.
  Py_XSETREF(pytorch.settings, Py_NewRef(args));
  Py_RETURN_NONE;
}

#include "direct.h"

}  // namespace

PyMODINIT_FUNC PyInit_fastkern_launcher() {
  static PyMethodDef methods[] = {
      {"replay", _PyCFunction_CAST(launcher_replay), METH_FASTCALL, nullptr},
      {"record", _PyCFunction_CAST(launcher_record), METH_FASTCALL, nullptr},
      {}};
  static PySequenceMethods sized = {
      [](PyObject* self) { return reinterpret_cast<Launcher*>(self)->used; }};
  static PyTypeObject type = {PyVarObject_HEAD_INIT(nullptr, 0) "fastkern_launcher.Launcher"};
  type.tp_basicsize = sizeof(Launcher);
  type.tp_flags |= Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL;
  type.tp_vectorcall_offset = offsetof(Launcher, vectorcall);
  type.tp_call = PyVectorcall_Call;
  type.tp_new = launcher_new;
  type.tp_dealloc = launcher_dealloc;
  type.tp_as_sequence = &sized;
  type.tp_methods = methods;

  static PyMethodDef functions[] = {
      {"configure", configure, METH_VARARGS, nullptr},
      {"tabulate", tabulate, METH_O, nullptr},
      {"launch", launch, METH_VARARGS, nullptr},
      {}};
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "fastkern_launcher", nullptr, -1,
                                   functions};
  PyObject* module = PyModule_Create(&definition);
  if (module && PyModule_AddType(module, &type) < 0) Py_CLEAR(module);
  return module;
}
