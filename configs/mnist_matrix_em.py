"""Matrix capsules with EM routing (Hinton, Sabour and Frosst 2018). The recipe is ours."""

from ml_collections import ConfigDict

from capsjax.config import benchmark_config


def get_config() -> ConfigDict:
    config = benchmark_config("mnist")
    config.data.validation_fraction = 0.03
    config.data.normalize = "per_channel"
    config.data.augment.pad = 2
    config.model.architecture = "matrix_capsules"
    config.model.routing = "em"
    config.model.capsules = 32
    # With a third iteration the couplings are nearly 0 or 1, and learning is slow to start.
    config.model.iterations = 2
    config.model.routing_options.update(init_scale=1.0, lambda_final=0.1, variance_floor=0.01)
    config.model.routing_options.init_activation = 0.5
    config.train.loss = "spread"
    config.train.optimizer = "adam"
    config.train.learning_rate = 0.02
    config.train.weight_decay = 2e-7
    config.train.schedule = "exponential"
    config.train.decay_rate = 0.8
    config.train.batch_size = 16
    config.train.epochs = 30
    return config
