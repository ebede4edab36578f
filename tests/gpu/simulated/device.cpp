// CUDA devices for a build of torch that has none: host memory and CPU kernels, under CUDA's rules.
//
// It is linked under the driver's name, and answers the one question that lightning_ft asks of the driver.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/library.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <mutex>
#include <set>
#include <vector>

using at::IntArrayRef, at::Tensor, c10::Device, c10::DeviceIndex, c10::IValue, c10::Stream, std::optional;

constexpr int MOST_DEVICES = 8;

// What tests read and set. `library.py` has the same fields, and says what they mean.
struct Gpu {
  std::atomic<int64_t> syncs, live_bytes, peak_bytes, limit_bytes, is_broken, is_hung, downloaded_bytes;
};

extern "C" {
Gpu gpus[MOST_DEVICES];
int gpu_count;
pid_t driver_owner;
void (*on_sync)();
c10::GeneratorImpl* generators[MOST_DEVICES];
}

namespace {

constexpr size_t GRAIN = 512;  // of CUDA's caching allocator
thread_local DeviceIndex current = 0;

[[noreturn]] void fail(const std::string& what) {
  throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, 1, "CUDA error: " + what);
}

void start_driver() {
  if (!driver_owner) driver_owner = getpid();
  if (driver_owner != getpid()) fail("initialization error");
}

Gpu& use(DeviceIndex index) {
  start_driver();
  Gpu& gpu = gpus[index < 0 ? current : index];
  if (gpu.is_broken) fail("uncorrectable ECC error encountered");
  return gpu;
}

// Copies to pinned memory that nobody has waited for. Until somebody does, their targets hold garbage.
struct Downloads {
  static inline std::mutex mutex;
  static inline auto& pending = *new std::vector<std::pair<c10::Storage, std::string>>;  // with the bytes to come

  static void hold_back(const c10::Storage& target) {
    std::lock_guard lock(mutex);
    pending.emplace_back(target, std::string(static_cast<const char*>(target.data()), target.nbytes()));
    memset(target.mutable_data(), 0xa5, target.nbytes());
  }

  // Those to `only`, or else all. Returns whether there were any.
  static bool complete(const void* only = nullptr) {
    std::remove_reference_t<decltype(pending)> done, others;  // freed outside the lock, since that may take the GIL
    std::lock_guard lock(mutex);
    for (auto& each : pending) (!only || each.first.data() == only ? done : others).push_back(std::move(each));
    pending.swap(others);
    for (auto& [target, bytes] : done) memcpy(target.mutable_data(), bytes.data(), bytes.size());
    return !done.empty();
  }
};

void synchronize(DeviceIndex index) {
  Gpu& gpu = use(index);
  gpu.syncs++;
  if (on_sync) on_sync();
  while (gpu.is_hung) usleep(10000);
  Downloads::complete();
}

// Whoever asks while downloads are under way is told no, once.
bool is_idle(DeviceIndex index) { return !use(index).is_hung && !Downloads::complete(); }

struct Allocator final : c10::Allocator {
  struct Allocation {
    void* data;
    int64_t bytes;
    Gpu& gpu;
  };

  c10::DataPtr allocate(size_t wanted) override {
    Gpu& gpu = use(current);
    int64_t bytes = (wanted + GRAIN - 1) / GRAIN * GRAIN;
    bool fits = bytes <= gpu.limit_bytes - gpu.live_bytes;
    TORCH_CHECK_WITH(OutOfMemoryError, fits, "CUDA out of memory. Tried to allocate ", bytes, " bytes.");
    gpu.peak_bytes = std::max<int64_t>(gpu.peak_bytes, gpu.live_bytes += bytes);
    void* data = bytes ? memset(aligned_alloc(GRAIN, bytes), 0xff, bytes) : nullptr;  // NaN, until it is written
    return {data, new Allocation{data, bytes, gpu}, release, Device(at::kCUDA, current)};
  }

  static void release(void* context) {
    std::unique_ptr<Allocation> allocation(static_cast<Allocation*>(context));
    allocation->gpu.live_bytes -= allocation->bytes;
    free(allocation->data);
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} allocator;

struct PinnedAllocator final : c10::Allocator {
  static inline std::mutex mutex;
  static inline auto& pinned = *new std::set<const void*>;  // never destroyed: tensors outlive this library's statics

  c10::DataPtr allocate(size_t bytes) override {
    start_driver();
    void* data = aligned_alloc(GRAIN, bytes / GRAIN * GRAIN + GRAIN);
    std::lock_guard lock(mutex);
    pinned.insert(data);
    return {data, data, release, at::kCPU};
  }

  static void release(void* data) {
    std::lock_guard lock(mutex);
    pinned.erase(data);
    free(data);
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} pinned_allocator;

// Every kernel has ended when its launch returns, so all streams are one and all events are past.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return at::kCUDA; }
  DeviceIndex deviceCount() const noexcept override {
    if (!driver_owner) driver_owner = getpid();
    return gpu_count;
  }
  Device getDevice() const override { return {at::kCUDA, current}; }
  void setDevice(Device device) const override {
    if (device.index() >= gpu_count) fail("invalid device ordinal");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override { current = device.has_index() ? device.index() : current; }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice()); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream& stream) const override { return is_idle(stream.device_index()); }
  void synchronizeStream(const Stream& stream) const override { synchronize(stream.device_index()); }
  void synchronizeDevice(DeviceIndex index) const override { synchronize(index); }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return is_idle(current); }
  void synchronizeEvent(void*) const override { synchronize(current); }
  double elapsedTime(void*, void*, DeviceIndex) const override { return 0; }
};

at::Generator generator_of(DeviceIndex index) {
  return at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generators[index < 0 ? current : index]));
}

struct CUDAHooks final : at::CUDAHooksInterface {
  explicit CUDAHooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex index) const override { return gpus[index].peak_bytes; }
  DeviceIndex deviceCount() const override { return gpu_count; }
  DeviceIndex getCurrentDevice() const override { return current; }
  at::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard lock(PinnedAllocator::mutex);
    return PinnedAllocator::pinned.contains(data);
  }
  at::Generator getNewGenerator(DeviceIndex) const override { return at::detail::createCPUGenerator(); }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    thread_local at::Generator kept;
    return kept = generator_of(index);
  }
};

// DDP insists on one for its statistics.
struct Timer final : c10d::Timer {
  explicit Timer(Device) {}
  optional<int64_t> measureDifference(Event, Event) override { return {}; }
};

// ---- The kernels that have to know whose memory it is

const c10::DispatchKeySet ON_DEVICE(c10::DispatchKey::CUDA), ON_HOST(c10::DispatchKey::CPU);

Tensor empty(IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>, optional<Device> device,
             optional<bool>, optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &allocator, ON_DEVICE, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<at::ScalarType> dtype, optional<at::Layout>,
                     optional<Device> device, optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, &allocator, ON_DEVICE, c10::dtype_or_default(dtype));
}

// The same memory as a CPU tensor, which keeps it alive.
Tensor alias_on_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  const c10::Storage& storage = tensor.storage();
  auto forget = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
  c10::DataPtr data(storage.mutable_data(), new c10::Storage(storage), forget, at::kCPU);
  c10::Storage same({}, storage.nbytes(), std::move(data), c10::GetCPUAllocator(), /*resizable=*/true);
  Tensor alias = at::detail::make_tensor<c10::TensorImpl>(std::move(same), ON_HOST, tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

void grow_storage(const Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  size_t bytes = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (bytes <= storage.nbytes()) return;
  c10::DeviceGuard guard(tensor.device());
  c10::DataPtr larger = allocator.allocate(bytes);
  if (storage.nbytes()) memcpy(larger.get(), storage.data(), storage.nbytes());
  storage.set_data_ptr_noswap(std::move(larger));
  storage.set_nbytes(bytes);
}

const Tensor& resize_(const Tensor& tensor, IntArrayRef sizes, optional<at::MemoryFormat> format) {
  if (tensor.sizes() != sizes) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  grow_storage(tensor);
  return tensor;
}

Tensor& set_to_part(Tensor& tensor, at::Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  TORCH_CHECK(storage.device() == tensor.device(), "A tensor on ", tensor.device(), " cannot take a storage on ", storage.device());
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  strides.empty() ? impl->set_sizes_contiguous(sizes) : impl->set_sizes_and_strides(sizes, strides);
  grow_storage(tensor);
  return tensor;
}

Tensor& set_to_storage(Tensor& tensor, at::Storage storage) {
  return set_to_part(tensor, storage, 0, static_cast<int64_t>(storage.nbytes() / tensor.itemsize()), {});
}

Tensor& set_to_tensor(Tensor& tensor, const Tensor& other) {
  return set_to_part(tensor, other.storage(), other.storage_offset(), other.sizes(), other.strides());
}

Tensor& copy_(Tensor& to, const Tensor& from, bool non_blocking) {
  DeviceIndex index = (to.is_cuda() ? to : from).device().index();
  use(index).downloaded_bytes += to.is_cpu() ? to.nbytes() : 0;
  if (to.is_cuda() != from.is_cuda() && to.numel() && !non_blocking) synchronize(index);
  at::AutoDispatchBelowADInplaceOrView no_autograd;
  const Tensor& on_host = to.is_cuda() ? from : to;
  bool is_pinned = on_host.is_cpu() && at::detail::getCUDAHooks().isPinnedPtr(on_host.storage().data());
  bool was_pending = is_pinned && Downloads::complete(on_host.storage().data());  // a stream keeps copies in order
  alias_on_host(to).copy_(alias_on_host(from));
  bool is_whole = to.nbytes() == to.storage().nbytes();  // or another part of it may be in use
  if (was_pending || (is_pinned && non_blocking && to.is_cpu() && is_whole)) Downloads::hold_back(on_host.storage());
  return to;
}

// ---- All other kernels

// Their results, or the shapes of those, have to reach the host.
const std::set<std::string> SYNCHRONIZING = {
    "aten::_local_scalar_dense", "aten::equal",      "aten::nonzero",           "aten::masked_select", "aten::bincount",
    "aten::_unique2",            "aten::unique_dim", "aten::unique_consecutive"};

// One call of a CPU kernel on aliases of its arguments.
class Launch {
 public:
  explicit Launch(const c10::FunctionSchema& schema) : schema_(schema) {}

  void to_host(IValue& value, const c10::Argument& argument) {
    bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    if (value.isDevice() && value.toDevice().is_cuda()) {
      if (value.toDevice().has_index()) runs_on(value.toDevice());
      value = Device(at::kCPU);
    } else if (value.isTensorList() || value.isOptionalTensorList()) {
      value = map(value, [&](IValue& item) { to_host(item, argument); });
    } else if (value.isTensor() && value.toTensor().defined()) {
      Tensor tensor = value.toTensor();
      bool is_index = argument.name() == "indices" && schema_.name().find("index") != std::string::npos;
      // A mask is turned into indices, and indices on the host are copied.
      syncs += is_index && (tensor.is_cpu() || tensor.scalar_type() == at::kBool);
      if (tensor.is_cuda() || is_written || (tensor.dim() && !is_index)) runs_on(tensor.device());
      if (tensor.is_cuda()) value = alias(tensor);
    }
  }

  void to_device(IValue& value) {
    if (value.isTensorList()) {
      value = map(value, [&](IValue& item) { to_device(item); });
    } else if (value.isTensor() && value.toTensor().defined()) {
      value = original_or_copy(value.toTensor());
    }
  }

  // A kernel resizes its `out`, and that moves an alias to other memory.
  void follow_resizes() {
    for (auto& [tensor, alias] : aliases_) {
      if (alias.sizes() == tensor.sizes() && alias.strides() == tensor.strides()) continue;
      bool has_moved = alias.storage().data() != tensor.storage().data();
      tensor.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides());
      grow_storage(tensor);
      if (has_moved) alias_on_host(tensor).copy_(alias);
    }
  }

  optional<Device> device;
  int syncs = 0;

 private:
  template <typename Change>
  static IValue map(const IValue& value, Change change) {
    auto items = value.toList().copy();
    for (size_t index = 0; index < items.size(); index++) {
      IValue item = items.get(index);
      change(item);
      items.set(index, item);
    }
    return items;
  }

  void runs_on(Device other) {
    TORCH_CHECK(!device || *device == other, "Expected all tensors to be on the same device, but found at least two devices, ",
                *device, " and ", other, "! (in ", schema_.name(), ")");
    device = other;
  }

  Tensor alias(const Tensor& tensor) {
    for (auto& [known, alias] : aliases_)
      if (known.is_same(tensor)) return alias;
    return aliases_.emplace_back(tensor, alias_on_host(tensor)).second;
  }

  Tensor original_or_copy(const Tensor& result) {
    for (auto& [tensor, alias] : aliases_)
      if (alias.is_same(result)) return tensor;
    Tensor dense = result.is_non_overlapping_and_dense() ? result : result.contiguous();
    Tensor copy = empty_strided(dense.sizes(), dense.strides(), dense.scalar_type(), {}, {}, {});
    alias_on_host(copy).copy_(dense);
    return copy;
  }

  const c10::FunctionSchema& schema_;
  std::vector<std::pair<Tensor, Tensor>> aliases_;
};

// While it lives, CPU kernels draw from the current device's generator.
struct DrawingOnDevice {
  DrawingOnDevice() { swap(); }
  ~DrawingOnDevice() { swap(); }
  static void swap() {
    at::Generator host = at::detail::getDefaultCPUGenerator(), device = generator_of(current);
    Tensor state = host.get_state();
    host.set_state(device.get_state());
    device.set_state(state);
  }
};

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  Launch launch(schema);
  size_t position = stack->size() - schema.arguments().size();
  for (const c10::Argument& argument : schema.arguments()) launch.to_host((*stack)[position++], argument);
  c10::OptionalDeviceGuard guard(launch.device);
  use(current);
  for (launch.syncs += SYNCHRONIZING.count(schema.name()); launch.syncs; launch.syncs--) synchronize(current);
  at::AutoDispatchBelowADInplaceOrView no_autograd;
  {
    optional<DrawingOnDevice> drawing;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace();
    op.redispatchBoxed(ON_HOST, stack);
  }
  launch.follow_resizes();
  for (position = stack->size() - schema.returns().size(); position < stack->size(); position++) launch.to_device((*stack)[position]);
}

const bool is_registered = (c10::SetAllocator(at::kCUDA, &allocator), true);

}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

namespace at {
REGISTER_CUDA_HOOKS(CUDAHooks);
}

namespace c10d {
C10_REGISTER_TYPED_CLASS(TimerRegistry, at::kCUDA, ::Timer)
}

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>()); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize_);
  library.impl("set_.source_Storage_storage_offset", set_to_part);
  library.impl("set_.source_Storage", set_to_storage);
  library.impl("set_.source_Tensor", set_to_tensor);
  library.impl("copy_", copy_);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view", at::native::view);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("record_stream", [](Tensor&, Stream) {});
}

extern "C" {
int current_device() { return current; }
void set_current_device(int index) { current = index; }
void swap_memory(c10::StorageImpl* one, c10::StorageImpl* other) {
  size_t bytes = one->nbytes();
  other->set_data_ptr_noswap(one->set_data_ptr(std::move(other->mutable_data_ptr())));
  one->set_nbytes(other->nbytes());
  other->set_nbytes(bytes);
}
int cuDeviceGetCount(int* count) {
  constexpr int SUCCESS = 0, NOT_INITIALIZED = 3;
  *count = gpu_count;
  return driver_owner ? SUCCESS : NOT_INITIALIZED;
}
}
