from setuptools import setup

from torchkiln import BuildExtension, CppExtension

setup(
    packages=["kiln_pybind11"],
    ext_modules=[CppExtension("kiln_pybind11._C", ["csrc/swish.cpp"])],
    cmdclass={"build_ext": BuildExtension},
)
