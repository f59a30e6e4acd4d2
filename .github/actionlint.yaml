self-hosted-runner:
  labels: [gpu, neuron]
