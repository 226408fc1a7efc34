// fas._cuda. Importing it touches no driver: the runtime is linked statically and starts on first use.
#include "../common/bind.h"
#include "launchers.cuh"

PYBIND11_MODULE(_cuda, module) {
  using namespace fas::cuda;
  fas::define(module, "histogram_forward", histogram_forward);
  fas::define(module, "histogram_backward", histogram_backward);
  fas::define(module, "style_basis", style_basis);
  fas::define(module, "style_forward", style_forward);
  fas::define(module, "style_backward", style_backward);
  module.def("histogram_groups", histogram_groups);
  module.def("use_device", [](int device) { check(cudaSetDevice(device)); });
  module.attr("style_groups") = style::GROUPS;
}
