// The Python module sdpa._C. Importing it registers the ops; its functions choose the CPU's ISA.
#include <Python.h>

#include <string>

#include "cpu/kernels.h"

namespace {

PyObject* cpu_isas(PyObject*, PyObject*) {
  const auto isas = sdpa::cpu::supported_isas();
  PyObject* names = PyList_New(isas.size());
  for (size_t i = 0; names && i < isas.size(); ++i) {
    PyObject* name = PyUnicode_FromString(isas[i]);
    if (!name || PyList_SetItem(names, i, name) < 0) Py_CLEAR(names);
  }
  return names;
}

PyObject* cpu_isa(PyObject*, PyObject*) { return PyUnicode_FromString(sdpa::cpu::selected_isa()); }

PyObject* select_cpu_isa(PyObject*, PyObject* arguments) {
  const char* name;
  if (!PyArg_ParseTuple(arguments, "s", &name)) return nullptr;
  if (sdpa::cpu::select_isa(name)) Py_RETURN_NONE;
  std::string choices;
  for (const char* isa : sdpa::cpu::supported_isas())
    choices.append(choices.empty() ? "" : ", ").append(isa);
  return PyErr_Format(PyExc_RuntimeError,
                      "sdpa: the ISA must be one that this CPU runs (%s), got '%s'",
                      choices.c_str(), name);
}

PyMethodDef functions[] = {
    {"cpu_isas", cpu_isas, METH_NOARGS, "The instruction sets that this CPU runs, best first."},
    {"cpu_isa", cpu_isa, METH_NOARGS, "The instruction set in use."},
    {"select_cpu_isa", select_cpu_isa, METH_VARARGS, "Use this instruction set from now on."},
    {},
};

PyModuleDef module = {
    PyModuleDef_HEAD_INIT, "_C", nullptr, -1, functions, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__C() { return PyModule_Create(&module); }
