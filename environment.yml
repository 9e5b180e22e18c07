# Everything that builds and tests Limber, without root:
#   conda env create -f environment.yml && conda activate limber && scripts/test
name: limber
channels: [conda-forge, nodefaults]
dependencies:
  - ccache
  - cereal
  - ceres-solver
  - cli11
  - cmake
  - eigen
  - fmt
  - git
  - gmock
  - gtest
  - gxx
  - libboost-devel
  - libhwy
  - libsodium
  - ninja
  - nlohmann_json
  - pkg-config
  - python
  - spdlog >=1.15 # older ones bring a fmt of their own
  - tomlplusplus
  - xxhash
  - zlib
