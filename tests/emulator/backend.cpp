// A CUDA back end for a CPU build of torch. Device tensors are plain tensors with CUDA's dispatch keys over host memory.
// An operation relabels its arguments as CPU tensors, runs the CPU kernel, and labels them and its results CUDA again.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
using namespace c10;
static const Device GPU(kCUDA, 0), HOST(kCPU);
static auto& lock = *new std::recursive_mutex;
static auto& pinned = *new std::map<const char*, size_t>;
static auto& notes = *new std::map<std::string, int64_t>;
extern "C" { int64_t emu_live = 0, emu_peak = 0, emu_limit = INT64_MAX, emu_pinned = 0, emu_pin_limit = INT64_MAX; }
static void note(const std::string& what, int64_t n = 1) { std::lock_guard g(lock); notes[what] += n; }

// Each allocation and release, as "id bytes" with negative bytes for a release.
static auto& trace = *new std::string;
extern "C" { int64_t emu_tracing = 0; }
static void log_block(void* id, int64_t bytes) {
  if (emu_tracing) trace += std::to_string((intptr_t)id) + " " + std::to_string(bytes) + "\n";
}
extern "C" const char* emu_trace() { return trace.c_str(); }

struct Block { DataPtr inner; int64_t size; };
static void free_block(void* p) {
  std::lock_guard g(lock);
  log_block(p, -((Block*)p)->size);
  emu_live -= ((Block*)p)->size;
  delete (Block*)p;
}
static DataPtr adopt(DataPtr inner, size_t bytes) {
  std::lock_guard g(lock);
  auto* block = new Block{std::move(inner), int64_t((bytes + 511) / 512 * 512)};
  log_block(block, block->size);
  emu_peak = std::max(emu_peak, emu_live += block->size);
  return {block->inner.get(), block, free_block, GPU};
}
struct DeviceMemory : Allocator {
  DataPtr allocate(size_t n) override { return adopt(GetCPUAllocator()->allocate(n), n); }
  void copy_data(void* to, const void* from, size_t n) const override { memcpy(to, from, n); }
} device_memory;

extern "C" int emu_pin(const char* p, size_t n) {  // returns CUDA's error code
  std::lock_guard g(lock);
  if (emu_pinned + int64_t(n) > emu_pin_limit) return 2;
  pinned[p] = n, emu_pinned += n;
  return 0;
}
extern "C" int emu_unpin(const char* p) {
  std::lock_guard g(lock);
  emu_pinned -= pinned[p], pinned.erase(p);
  return 0;
}
struct PinnedMemory : DeviceMemory {
  DataPtr allocate(size_t n) override {
    char* p = (char*)aligned_alloc(64, n / 64 * 64 + 64);
    if (emu_pin(p, n)) {
      free(p);
      TORCH_CHECK(false, "CUDA error: out of memory");
    }
    return {p, p, [](void* q) { emu_unpin((char*)q), free(q); }, HOST};
  }
} pinned_memory;
static bool is_pinned(const void* p) {
  std::lock_guard g(lock);
  auto it = pinned.upper_bound((const char*)p);
  return it != pinned.begin() && (--it, (const char*)p < it->first + it->second);
}

static void label(const at::Tensor& t, Device device) {
  auto* impl = t.unsafeGetTensorImpl();
  impl->_change_backend_component_keys(device);
  impl->device_opt_ = device;
  if (t.is_sparse()) {
    auto* sparse = static_cast<at::SparseTensorImpl*>(impl);
    label(sparse->indices_, device), label(sparse->values_, device);
  } else if (auto* storage = impl->storage_.unsafeGetStorageImpl()) {
    if (device == GPU && storage->data_ptr_.get_deleter() != free_block)
      storage->data_ptr_ = adopt(std::move(storage->data_ptr_), storage->nbytes());
    storage->data_ptr_.unsafe_set_device(device);
    storage->allocator_ = device == GPU ? &device_memory : GetCPUAllocator();
  }
}
template <class F> static void each_tensor(const IValue& v, F f) {
  if (v.isTensor()) { if (v.toTensor().defined()) f(v.toTensor()); }
  else if (v.isList()) for (auto& one : v.toListRef()) each_tensor(one, f);
}

// Kernels, and a type, that are taken away to stand in for another maker's device.
static auto& missing = *new std::set<std::string>;
extern "C" void emu_take_away(const char* name) { missing.insert(name); }

static void on_cpu(const OperatorHandle& op, torch::jit::Stack* stack) {
  auto& schema = op.schema();
  auto name = schema.name();
  TORCH_CHECK_NOT_IMPLEMENTED(!missing.count(name), name, " is not implemented for this device (emulated).");
  size_t n = schema.arguments().size(), first = stack->size() - n;
  bool copies = name == "aten::copy_";
  bool indexes = name.find("aten::index") == 0 || name == "aten::_index_put_impl_";
  std::vector<at::Tensor> tensors;
  std::vector<at::Generator> generators;
  for (size_t i = 0; i < n; i++) {
    auto& value = (*stack)[first + i];
    auto& argument = schema.arguments()[i];
    bool written = argument.alias_info() && argument.alias_info()->isWrite();
    each_tensor(value, [&](const at::Tensor& t) {
      if (t.is_cuda()) return tensors.push_back(t);
      if (copies || t.unsafeGetTensorImpl()->is_wrapped_number()) return;
      TORCH_CHECK((t.dim() == 0 && !written) || (indexes && argument.name() == "indices"),
        "Expected all tensors to be on the same device, but ", name, " got `", argument.name(), "` on ", t.device());
    });
    if (value.isDevice() && value.toDevice().is_cuda()) {
      TORCH_CHECK(value.toDevice().index() <= 0, "CUDA error: invalid device ordinal");
      value = HOST;
    }
    if (value.isGenerator()) {
      TORCH_CHECK(value.toGenerator().device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
      generators.push_back(value.toGenerator());
    }
  }
  bool stays_on_host = false;
  if (copies) {
    auto &to = (*stack)[first].toTensor(), &from = (*stack)[first + 1].toTensor();
    stays_on_host = !to.is_cuda();
    if (to.is_cuda() != from.is_cuda() && !to.is_sparse()) {
      auto& host = stays_on_host ? to : from;
      bool async = (*stack)[first + 2].toBool() && is_pinned(host.const_data_ptr());
      auto kind = std::string(stays_on_host ? "down" : "up") + (async ? " async" : " blocking");
      note(kind + " calls"), note(kind + " bytes", (stays_on_host ? from : to).nbytes());
    }
  } else {
    note(name);
  }
  auto label_all = [&](Device device) {
    for (auto& t : tensors) label(t, device);
    for (auto& g : generators) g.unsafeGetGeneratorImpl()->device_ = device;
  };
  label_all(HOST);
  try {
    impl::ExcludeDispatchKeyGuard below(autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset);
    op.callBoxed(stack);
  } catch (...) { label_all(GPU); throw; }
  label_all(GPU);
  if (!stays_on_host)
    for (size_t i = first; i < stack->size(); i++) each_tensor((*stack)[i], [](const at::Tensor& t) { label(t, GPU); });
  if (!stays_on_host && missing.count("fp64"))
    for (size_t i = first; i < stack->size(); i++) each_tensor((*stack)[i], [](const at::Tensor& t) {
      TORCH_CHECK_TYPE(t.scalar_type() != kDouble, "This device has no float64 (emulated).");
    });
  TORCH_CHECK_WITH(OutOfMemoryError, emu_live <= emu_limit || copies, "CUDA out of memory (emulated).");
}

static at::Generator new_generator() {
  auto generator = at::detail::createCPUGenerator();
  generator.unsafeGetGeneratorImpl()->device_ = GPU;
  return generator;
}
namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return 1; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex current_device() const override { return 0; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  bool isPinnedPtr(const void* p) const override { return ::is_pinned(p); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  Allocator* getCUDADeviceAllocator() const override { return &device_memory; }
  Generator getNewGenerator(DeviceIndex) const override { return new_generator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks)
}
struct Guard : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device exchangeDevice(Device) const override { return GPU; }
  Device getDevice() const override { return GPU; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, GPU); }
  Stream getDefaultStream(Device d) const override { return getStream(d); }
  Stream exchangeStream(Stream) const noexcept override { return getStream(GPU); }
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
};
static impl::DeviceGuardImplRegistrar guard(kCUDA, new Guard);

extern "C" void emu_register(const char* space, const char* name, bool sparse) {
  SetAllocator(kCUDA, &device_memory);
  auto key = sparse ? DispatchKey::SparseCUDA : DispatchKey::CUDA;
  auto* library = new torch::Library(torch::Library::IMPL, space, key, "", 0);
  library->impl(name, torch::CppFunction::makeFromBoxedFunction<on_cpu>());
}
extern "C" const char* emu_notes() {
  static std::string text;
  text.clear();
  for (auto& [what, n] : notes) text += what + "\t" + std::to_string(n) + "\n";
  notes.clear();
  return text.c_str();
}
