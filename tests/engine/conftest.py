import tensorflow as tf

# As in `layerwise run`, each task gets a logical device of its own.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 9
)
