"""What became of each released name that is no longer where it was."""


def _in(module: str, *names: str, **renamed: str) -> dict[str, str]:
    """Maps names to where they are in a module: under the same name, or as `Old="New"`."""
    pairs = {name: name for name in names} | renamed
    return {old: f"rlexp.{module}:{new}" for old, new in pairs.items()}


# By released module, each name's new place. A module that has no file any more is made up.
MOVED = {
    "rlexp.algorithms.dpo": _in("compat.algorithms", "Dpo"),
    "rlexp.algorithms.grpo": _in("compat.algorithms", "Grpo"),
    "rlexp.algorithms.grpo_loss": _in("compat.losses", "GrpoLoss"),
    "rlexp.algorithms.loop": _in("compat.protocols", "Algorithm", "Policy"),
    "rlexp.algorithms.losses": _in("compat.losses", "DpoLoss", "SftLoss", "flat", "trained_tokens"),
    "rlexp.algorithms.rollouts": _in("compat.rollouts", "Group", "Rollout", "Sampler"),
    "rlexp.algorithms.sft": _in("compat.algorithms", "Sft"),
    "rlexp.checkpoints.tensors": _in("checkpoints.tensors", Part="TensorSlice"),
    "rlexp.cli.resume": _in("run.resume", "relocated", "resumed_path", "starting_settings")
    | _in("cli.sweeps", "record_sweep"),
    "rlexp.cli.sweeps": _in("compat.runs", "run_member"),
    "rlexp.config.schema": _in("algorithms.grpo", "GrpoConfig")
    | _in("algorithms.dpo", "DpoConfig")
    | _in("algorithms.sft", "SftConfig")
    | _in("config.schema", Share="Proportion"),
    "rlexp.data.batching": _in("data.micro_batches", "balance")
    | _in("compat.batching", "MicroBatch", "deal", "micro_batches", "parts_of", "token_count"),
    "rlexp.data.packing": _in("compat.batching", "Pack", "pack"),
    "rlexp.doctor.generation": _in("doctor.generation", Sampler="GeneratorChecks")
    | _in("compat.records", "Groups"),
    "rlexp.doctor.patient": _in("doctor.worker", "Trace", "tracing")
    | _in("compat.workers", "Patient"),
    "rlexp.doctor.probes": _in("compat.losses", "Likelihood", "Unlikelihood"),
    "rlexp.generation.engine": _in("generation.engine", share_requests="assign_requests"),
    "rlexp.kernels.linear": _in("parallel.linear", speed_up_linears="convert_linears"),
    "rlexp.modeling.base": _in("compat.training", Loss="MicroBatchLoss"),
    "rlexp.modeling.context": _in("modeling.context", portion_size="shard_size")
    | _in("compat.training", "Portion", "portion_of", "portion_rows"),
    "rlexp.modeling.exact.gradients": _in("modeling.exact.gradients", Ledger="GradientAccumulator"),
    "rlexp.modeling.exact.layers": _in("modeling.exact.layers", Account="GradientBuffer"),
    "rlexp.modeling.kv_cache": _in("compat.kv_cache", "KVCache"),
    "rlexp.parallel.distribute": _in(
        "parallel.parallelize",
        *("catalogue_of", "first_names", "stored_tensors"),
        Distributed="Parallelized",
        distribute="parallelize",
    ),
    "rlexp.parallel.fsdp": _in("parallel.fsdp", share_out="apply_fsdp"),
    "rlexp.parallel.groups": _in(
        "parallel.groups",
        Alone="SingleGroup",
        Imagined="FakeGroup",
        Parcel="Transfer",
        Processes="ProcessGroup",
    ),
    "rlexp.parallel.meeting": _in("parallel.rendezvous", "serve_store", Meeting="Rendezvous"),
    "rlexp.parallel.schedule": _in("parallel.schedule", run_schedule="run_1f1b"),
    "rlexp.parallel.shared_memory": _in("parallel.shared_memory", Neighbours="SharedMemoryGroup"),
    "rlexp.parallel.stages": _in("parallel.stages", keep_stage="apply_pp"),
    "rlexp.parallel.tensor": _in("parallel.tensor", cut_tensors="apply_tp"),
    "rlexp.report.runs": _in("report.history", "LAYOUT"),
    "rlexp.report.summary": _in("report.timing", "phase_seconds"),
    "rlexp.rewards.builtin": _in("rewards.maths", "UndecidedError"),
    "rlexp.rewards.numbers": _in("rewards.number_answers", "answer_fault"),
    "rlexp.rewards.process": _in("rewards.server", "serve"),
    "rlexp.run.interrupts": _in("compat.runs", "deferred_interrupts"),
    "rlexp.run.job": _in("compat.runs", "run_job", "start_algorithm"),
    "rlexp.run.plan": _in("compat.runs", "make_plan"),
    "rlexp.run.preflight": _in("compat.runs", "check_jobs"),
    "rlexp.run.texts": _in("compat.runs", "read_texts"),
    "rlexp.runtime.actors": _in("runtime.ray_group", "Calls", "Rank", Actors="RayWorkerGroup"),
    "rlexp.runtime.generators": _in("runtime.generator_worker", "build_generator")
    | _in("compat.policy", "Generators"),
    "rlexp.runtime.host": _in("compat.calls", "invoke"),
    "rlexp.runtime.policy": _in("compat.policy", "Policy", "start_policy"),
    "rlexp.runtime.worker": _in("compat.workers", "Worker"),
    "rlexp.training.trainer": _in("compat.training", "score"),
    "rlexp.types": _in("compat.records", "Outcome", "annotate")
    | _in("compat.protocols", "Objective"),
}

COLLECTIVES = {
    "sum_": "all_reduce",
    "stack": "all_gather",
    "collect": "all_gather_object",
    "exchange": "send_recv",
}
# By class, each method's old name and its new one.
RENAMED_METHODS = {
    "rlexp.generation.receiver:Receiver": {"generate": "complete"},
    "rlexp.modeling.exact.gradients:GradientAccumulator": {"account": "buffer", "close": "reduce"},
    "rlexp.parallel.fsdp:Root": {"gathered": "unsharded", "scatter": "reshard_all"},
    "rlexp.parallel.groups:FakeGroup": COLLECTIVES,
    "rlexp.parallel.groups:Group": COLLECTIVES,
    "rlexp.parallel.groups:ProcessGroup": COLLECTIVES,
    "rlexp.parallel.rendezvous:Rendezvous": {"attend": "join"},
    "rlexp.parallel.shared_memory:SharedMemoryGroup": {
        "gather_into": "all_gather_into",
        "sum_into": "reduce_scatter",
    },
    "rlexp.parallel.threads:_Threads": COLLECTIVES,
}

# By class, the adapter class that has its released methods now, and their names.
ADAPTED_METHODS = {
    "rlexp.algorithms.reference_cache:ReferenceCache": ("rlexp.compat.algorithms:Cache", ["fill"]),
    "rlexp.data.packing:Segment": ("rlexp.compat.batching:SegmentRows", ["visible"]),
    "rlexp.generation.engine:Engine": ("rlexp.compat.training:WholeBatchEngine", ["generate"]),
    "rlexp.modeling.base:LanguageModel": ("rlexp.compat.training:WholeBatchModel", ["run"]),
    "rlexp.modeling.exact.model:ExactModel": ("rlexp.compat.training:ForwardingModel", ["run"]),
    "rlexp.parallel.mesh:Mesh": ("rlexp.compat.training:MergingMesh", ["merge"]),
    "rlexp.report.runs:Run": ("rlexp.compat.records:ReportedRun", ["samples_completions"]),
    "rlexp.runtime.host:Host": ("rlexp.compat.calls:HostByName", ["call"]),
    "rlexp.runtime.ray_group:RayWorkerGroup": (
        "rlexp.compat.calls:GroupByName",
        ["call", "call_each", "start", "start_each"],
    ),
    "rlexp.training.trainer:Trainer": (
        "rlexp.compat.training:WholeBatchTrainer",
        ["gradients", "measure", "step"],
    ),
}

_MEETING, _POLICY = {"meeting": "rendezvous"}, {"policy": "clients"}
# By function, each argument's old name and its new one.
RENAMED_ARGUMENTS = {
    "rlexp.doctor.generation:GeneratorChecks.__init__": _POLICY,
    "rlexp.doctor.ranks:check_environment": _POLICY,
    "rlexp.doctor.ranks:check_replicas": _POLICY,
    "rlexp.doctor.ranks:check_tie": _POLICY,
    "rlexp.doctor.training:Comparison.__init__": _POLICY,
    "rlexp.doctor.visit:examine": {"patient": "worker"},
    "rlexp.generation.links:Broadcast.__init__": _MEETING,
    "rlexp.generation.receiver:Receiver.connect": _MEETING,
    "rlexp.generation.sender:Sender.connect": _MEETING,
    "rlexp.modeling.exact.layers:make_exact": {"ledger": "accumulator"},
    "rlexp.parallel.rendezvous:Rendezvous.__init__": {"venue": "endpoint"},
    "rlexp.run.saving:Saver.save": _POLICY,
    "rlexp.runtime.host:Host.join": _MEETING,
    "rlexp.runtime.launch:Team.__init__": {"venue": "endpoint"},
}
