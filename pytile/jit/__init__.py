"""From a kernel's definition to something that can be called."""

from pytile.jit.decorator import jit
from pytile.jit.factory import JITFunction
from pytile.jit.kernel import JITKernel, compile
from pytile.jit.parallel import par_compile
from pytile.jit.pass_configs import PassConfigKey
from pytile.runtime.params import KernelParam

__all__ = ["JITFunction", "JITKernel", "KernelParam", "PassConfigKey", "compile", "jit", "par_compile"]
