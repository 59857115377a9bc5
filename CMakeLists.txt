cmake_minimum_required(VERSION 3.20)

# The compiler and its dialect are Python, on the MLIR in the torch-mlir wheel: nothing is compiled.
project(torch-mlc LANGUAGES NONE)

install(
  DIRECTORY python/torch_mlc dialects/mlc_dialects
  DESTINATION .
  PATTERN "__pycache__" EXCLUDE
)

# The targets below are for a checkout, with the environment that tools/setup makes:
#   cmake -B build -DPython_EXECUTABLE=$PWD/.venv/bin/python
#   cmake --build build --target check-mlc
if(SKBUILD)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)

add_custom_target(check-mlc
  COMMAND ${CMAKE_COMMAND} -E env MLC_PYTHON=${Python_EXECUTABLE} tools/check lit pytest
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
  COMMENT "Running the lit and pytest suites"
  USES_TERMINAL
)

add_custom_target(mlc-dialect-docs
  COMMAND Python::Interpreter tools/generate_dialect_docs.py
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
  COMMENT "Generating the dialect's reference page"
)
