// pytile.runtime._launcher: checks a call's arguments, allocates its outputs and launches its kernels.
#include <pybind11/stl.h>

#include <deque>

#include "calling.h"
#include "layouts.h"
#include "plan.h"

namespace launcher {

class Launcher {
 public:
  // Each of `fallbacks` makes a plan that assumes less than the one before, given why that one cannot take a call.
  Launcher(Signature signature, Plan plan, std::vector<py::object> fallbacks, py::object default_tensor,
           py::object separate, py::object simulate, py::object record)
      : signature_(std::move(signature)), plans_{std::move(plan)}, fallbacks_(std::move(fallbacks)),
        default_tensor_(std::move(default_tensor)), separate_(std::move(separate)), simulate_(std::move(simulate)),
        record_(std::move(record)) {}

  py::object call(const py::tuple &arguments) {
    try {
      return check_and_run(arguments);
    } catch (const Refusal &refusal) {
      raise(refusal);
    } catch (const tl_host::InvalidArgument &error) {
      raise({error.cause, error.hint});
    }
  }

 private:
  [[noreturn]] void raise(const Refusal &refusal) const {
    const py::object type = py::module_::import("pytile.errors").attr("ArgumentError");
    const py::object &location = refusal.location.is_none() ? signature_.location : refusal.location;
    py::set_error(type, type(refusal.cause, refusal.hint, location));
    throw py::error_already_set();
  }

  py::object check_and_run(const py::tuple &arguments) {
    const bool has_hooks = torch_.has_hooks(arguments);
    if (torch_.may_be_traced(has_hooks))
      if (py::object outputs = record_(arguments); outputs.ptr() != Py_NotImplemented) return outputs;
    const Torch::WithoutHooks without_hooks(torch_, has_hooks);
    Scratch scratch;
    Call call(signature_, torch_, arguments, scratch);
    if (const InputPairs pairs = call.overlaps(scratch); !pairs.empty()) {
      const py::object remedy = separate_(arguments, pairs);  // other arguments, or a kernel that is right in place
      if (!py::isinstance<py::tuple>(remedy)) return remedy(*arguments);
      if (!remedy.is(arguments)) return check_and_run(remedy);
    }
    if (!call.masks.empty()) return check_and_run(signature_.as_bools(arguments, call.masks));
    if (!call.has_device()) {
      static const std::string name = "the default device";
      const py::object tensor = default_tensor_();
      call.place(tensor, torch_.view(tensor, name), name);
    }
    if (call.device.type == dlpack::kCpu) call.simulation = simulate_(arguments);
    py::object outputs = allocate_outputs(call);
    // Torch reuses freed memory only in stream order, so these need not outlive the call.
    auto workspaces = scratch.vector<py::object>();
    for (const Buffer &buffer : signature_.workspaces) workspaces.push_back(call.allocate(buffer));

    Plan *plan = &plans_.front().for_sizes(call.values).wide_enough(call.values);
    auto prepared = plan->prepare(call.values, scratch);
    for (size_t number = 0; const auto *obstacle = std::get_if<std::string>(&prepared); ++number) {
      if (number == fallbacks_.size()) throw Refusal{*obstacle};
      plan = &fallback(number, *obstacle).wide_enough(call.values);
      prepared = plan->prepare(call.values, scratch);
    }
    call.mark_written();
    plan->run(std::get<0>(prepared), call.device, torch_.current_stream(call.device), scratch);
    return outputs;
  }

  py::object allocate_outputs(Call &call) const {
    if (signature_.outputs.size() == 1) return call.allocate(signature_.outputs.front());
    py::list outputs;
    for (const Buffer &buffer : signature_.outputs) outputs.append(call.allocate(buffer));
    return outputs;
  }

  Plan &fallback(size_t number, const std::string &obstacle) {
    if (plans_.size() == number + 1) {
      Plan plan = fallbacks_[number](obstacle).cast<Plan>();
      if (plans_.size() == number + 1) plans_.push_back(std::move(plan));  // another thread may have, while Python ran
    }
    return plans_[number + 1];
  }

  Torch torch_;
  Signature signature_;
  std::deque<Plan> plans_;  // it grows without moving those that other threads are running
  std::vector<py::object> fallbacks_;
  py::object default_tensor_, separate_, simulate_;
  py::object record_;  // puts the call in the graph that torch is tracing, or gives NotImplemented if there is none
};

PYBIND11_MODULE(_launcher, module) {
  using std::string, std::vector;
  py::class_<Expression>(module, "Expression")
      .def_static("integer", &Expression::integer)
      .def_static("constant", &Expression::constant)
      .def_static("variable", &Expression::variable)
      .def_static("apply", &Expression::apply)
      .def_static("select", &Expression::select);
  py::class_<tl_host::FloatFormat>(module, "FloatFormat").def(py::init<int, int, double, bool>());
  py::class_<Scalar>(module, "Scalar")
      .def(py::init<size_t, string, string, int, bool, std::optional<tl_host::FloatFormat>>());
  py::class_<Pointer>(module, "Pointer").def(py::init<Scalar, bool>());
  py::class_<Buffer>(module, "Buffer")
      .def(py::init<size_t, string, string, py::object, vector<std::pair<int, int>>, vector<Expression>,
                    vector<Expression>, bool, bool, bool, bool, bool>());
  py::class_<Equation>(module, "Equation").def(py::init<Scalar, size_t, size_t, bool, int64_t, int64_t, Expression>());
  py::class_<Check>(module, "Check").def(py::init<Expression, py::str, py::object>());
  py::class_<Signature>(module, "Signature")
      .def(py::init<vector<std::variant<Buffer, Scalar, Pointer>>, vector<Buffer>, vector<Buffer>, vector<Equation>,
                    vector<Check>, size_t, py::object, py::object>());
  py::class_<tl_host::Im2col>(module, "Im2col").def(py::init<int, int, uint32_t>());
  py::class_<TensorMap>(module, "TensorMap")
      .def(py::init<Buffer, int, int, vector<uint32_t>, int, std::optional<tl_host::Im2col>>());
  py::class_<Alignment>(module, "Alignment").def(py::init<size_t, string, unsigned>());
  py::class_<Multiple>(module, "Multiple").def(py::init<size_t, unsigned>());
  py::class_<Launch>(module, "Launch")
      .def(py::init<std::array<Expression, 3>, unsigned, unsigned, vector<std::variant<Expression, size_t>>,
                    vector<TensorMap>, std::array<unsigned, 3>, bool, bool, unsigned>());
  py::class_<HipRuntime>(module, "HipRuntime").def(py::init<int, uintptr_t, uintptr_t, uintptr_t, uintptr_t>());
  py::class_<Module>(module, "Module")
      .def(py::init<vector<uintptr_t>, uintptr_t, uintptr_t, uintptr_t, py::object, uintptr_t, uintptr_t, uintptr_t,
                    vector<unsigned>, std::optional<HipRuntime>, int>(),
           "functions"_a, "launch"_a, "encode_tensor_map"_a, "encode_im2col"_a, "make_error"_a, "context"_a = 0,
           "get_context"_a = 0, "set_context"_a = 0, "resident_blocks"_a = vector<unsigned>(), "hip"_a = py::none(),
           "driver_version"_a = 0);
  py::class_<Plan>(module, "Plan")
      .def(py::init<vector<Launch>, vector<Alignment>, vector<Multiple>, py::object, vector<Expression>, py::object,
                    py::object>(),
           "launches"_a, "alignments"_a, "multiples"_a, "load"_a, "size_limits"_a = vector<Expression>(),
           "widen"_a = py::none(), "relax"_a = py::none());
  py::class_<Launcher, std::shared_ptr<Launcher>>(module, "Launcher")
      .def(py::init<Signature, Plan, vector<py::object>, py::object, py::object, py::object, py::object>())
      .def_property_readonly("call", &as_function<Launcher>);
  py::class_<Layouts, std::shared_ptr<Layouts>>(module, "Layouts")
      .def(py::init<>())
      .def_property_readonly("call", &as_function<Layouts>);
  module.def("call_directly", &call_directly);
}

}  // namespace launcher
