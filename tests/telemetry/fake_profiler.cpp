// Stands in for the CUDA driver and for an attached NVTX profiler, and prints what it is told.

#include <cstddef>
#include <cstdint>
#include <cstdio>

extern "C" int cuMemGetInfo_v2(std::size_t* free, std::size_t* total) {
  *free = 300;
  *total = 1000;
  return 0;
}

extern "C" int cuProfilerStart() {
  return std::printf("start ") < 0 ? 1 : 0;
}

extern "C" int cuProfilerStop() {
  return std::printf("stop ") < 0 ? 1 : 0;
}

#if __has_include(<nvtx3/nvToolsExt.h>)

#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

namespace {

int push_scope(const char* name) {
  return std::printf("<%s ", name);
}

int pop_scope() {
  return std::printf("> ");
}

int push_part(nvtxDomainHandle_t /*domain*/, const nvtxEventAttributes_t* range) {
  return std::printf("(%s ", range->message.ascii);
}

int pop_part(nvtxDomainHandle_t /*domain*/) {
  return std::printf(") ");
}

}  // namespace

extern "C" int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t export_table) {
  const auto hook = [&](NvtxCallbackModule module, int call, auto* function) {
    NvtxFunctionTable table = nullptr;
    unsigned size = 0;
    static_cast<const NvtxExportTableCallbacks*>(export_table(NVTX_ETID_CALLBACKS))
        ->GetModuleFunctionTable(module, &table, &size);
    *table[call] = reinterpret_cast<NvtxFunctionPointer>(function);
  };
  hook(NVTX_CB_MODULE_CORE, NVTX_CBID_CORE_RangePushA, push_scope);
  hook(NVTX_CB_MODULE_CORE, NVTX_CBID_CORE_RangePop, pop_scope);
  hook(NVTX_CB_MODULE_CORE2, NVTX_CBID_CORE2_DomainRangePushEx, push_part);
  hook(NVTX_CB_MODULE_CORE2, NVTX_CBID_CORE2_DomainRangePop, pop_part);
  return 1;
}

#endif
