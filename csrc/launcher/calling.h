// From Python's call of a kernel to C++, with neither a Python frame nor pybind11's dispatcher on the way.
#pragma once

#include <memory>

#include "refusal.h"

namespace launcher {

// A Python function that passes its one argument, a tuple, to `target->call`.
template <class Target> py::object as_function(std::shared_ptr<Target> target) {
  using Owner = std::shared_ptr<Target>;
  static constexpr auto call = [](PyObject *capsule, PyObject *arguments) -> PyObject * {
    try {
      const Owner &owner = *static_cast<Owner *>(PyCapsule_GetPointer(capsule, nullptr));
      return owner->call(py::reinterpret_borrow<py::object>(arguments)).release().ptr();
    } catch (py::error_already_set &error) {
      error.restore();
    } catch (const py::builtin_exception &error) {
      error.set_error();
    } catch (const std::bad_alloc &) {
      PyErr_NoMemory();
    } catch (const std::exception &error) {
      py::set_error(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  };
  static PyMethodDef definition{"call", call, METH_O, nullptr};
  const py::capsule capsule(new Owner(std::move(target)), [](void *owner) { delete static_cast<Owner *>(owner); });
  PyObject *function = PyCFunction_New(&definition, capsule.ptr());
  if (!function) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(function);
}

// A base class with no state, whose `kernel(*arguments)` is `kernel._call(arguments)`.
inline py::object make_launchable_type() {
  static PyObject *const attribute = PyUnicode_InternFromString("_call");
  const ternaryfunc call = [](PyObject *self, PyObject *arguments, PyObject *keywords) -> PyObject * {
    if (keywords && PyDict_GET_SIZE(keywords))
      return PyErr_Format(PyExc_TypeError, "%s.__call__() got an unexpected keyword argument %R",
                          Py_TYPE(self)->tp_name, (*py::reinterpret_borrow<py::dict>(keywords).begin()).first.ptr());
    PyObject *function = PyObject_GetAttr(self, attribute);  // a reference of its own, in case a thread replaces it
    if (!function) return nullptr;
    PyObject *result = PyObject_CallOneArg(function, arguments);
    Py_DECREF(function);
    return result;
  };
  PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void *>(call)}, {}};
  PyType_Spec spec{"pytile.runtime._launcher.Launchable", 0, 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
  PyObject *type = PyType_FromSpec(&spec);
  if (!type) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(type);
}

}  // namespace launcher
