name: device_parity
device: cuda
