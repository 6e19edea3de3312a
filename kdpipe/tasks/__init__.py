"""One function a stage: it reads its job's inputs, calls the layers below and returns facts."""
