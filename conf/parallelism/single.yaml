tp_size: 1  # tensor parallelism: any number up to the model's attention heads
cp_size: 1  # context parallelism
pp_size: 1  # pipeline parallelism
ep_size: 1  # expert parallelism: data-parallel ranks that share out each layer's experts
world_size: null  # trainer ranks; null is tp x cp x pp x ep, and what is left over is data parallelism
shard_size: null  # data-parallel ranks that share out one copy of the weights; null is all of them
cpu_offload: false  # on CUDA, keeps weights and optimizer state in host memory
