# The mixture of experts, fully trained, inside an allocation or under a launcher: 4 nodes of 8 GPUs.
recipe: sft
name: qwen-30b
model: {path: Qwen/Qwen3-VL-30B-A3B-Instruct, max_pixels: 1204224}
data: {train: "s3://my-bucket/rows/train.jsonl", eval: "s3://my-bucket/rows/test.jsonl"}
train: {global_batch: 128, epochs: 1, save_every: 100}
sft: {router_loss_weight: 0.001}
store: {path: /shared/vlmflow, mirror: "s3://my-bucket/vlmflow"}
compute: {nodes: 4, strategy: zero3, activation_checkpointing: true}
