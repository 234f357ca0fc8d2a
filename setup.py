from setuptools import find_packages, setup

setup(
    packages=[*find_packages("python"), "pmpp.csrc", "pmpp.triton_ops"],
    package_dir={"pmpp": "python/pmpp", "pmpp.csrc": "csrc", "pmpp.triton_ops": "triton_ops"},
)
