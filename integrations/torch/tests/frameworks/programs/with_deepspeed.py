"""DeepSpeed: ZeRO stages 1, 2 and 3 on the CPU, each with a checkpoint."""

import deepspeed
import torch
from record import record, weights_of
from tiny import classifier, samples
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler

deepspeed.init_distributed("gloo")
rank = deepspeed.comm.get_rank()
data = samples(64)

for stage in (1, 2, 3):
    model = classifier(rank)
    initial = weights_of(model)
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
        # The default sizes would keep so small a model whole, and allocate gigabytes.
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 100,
            "allgather_bucket_size": 100,
            "stage3_prefetch_bucket_size": 100,
            "stage3_param_persistence_threshold": 0,
        },
    }
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    losses = []
    for inputs, labels in DataLoader(data, batch_size=4, sampler=DistributedSampler(data)):
        loss = cross_entropy(engine(inputs), labels)
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    engine.save_checkpoint(f"stage{stage}")

    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        weights = weights_of(model)
    shared = {"gradient norm": engine.get_global_grad_norm()}
    record(f"zero{stage}", rank, initial=initial, weights=weights, shared=shared, own=losses)
    engine.destroy()

deepspeed.comm.destroy_process_group()
