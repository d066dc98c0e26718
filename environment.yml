# From the project's folder: micromamba create -f environment.yml
name: paddle-workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - make
  # Paddle and PaddleNLP come from their makers' wheels, and the rest with them, so that one
  # resolver settles NumPy and the MPI library. The reasons for each pin are in pyproject.toml.
  - pip:
      - .
