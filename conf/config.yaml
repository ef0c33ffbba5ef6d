defaults:
  - _self_
  - model: smollm2_135m
  - adapter: none
  - parallelism: single
  - backend: torch
  - dataset: arithmetic
  - environment: none
  - algorithm: grpo
  - logger: wandb
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0  # orders the data and keys the sampling
numerics: fast  # exact gives the same bits under any layout and on any processor, at about twice the time
resume: null  # a run folder, checkpoint or sweep folder to go on with
trust_run_code: false  # true lets a copied run use its own copy of a reward, tool or loss that is not here

cluster:
  device: auto  # auto, cpu or cuda; auto takes CUDA where there is a GPU
  address: null  # HOST:PORT or auto joins a Ray cluster; null starts a private local one
  wait: 0  # seconds to wait for an autoscaler, or for other jobs to end
  timeout: 1800  # seconds without progress on any rank, or for one to wait for the others
  max_restarts: 2  # after a rank dies or hangs
  parallel_jobs: 1  # a sweep's jobs at a time; auto is as many as the devices hold

sampling:
  temperature: 1.0
  top_p: 1.0  # 1 is off
  top_k: null  # null is off; applied before top_p
  max_new_tokens: 256  # of all turns of an episode, with its observations, or of each reply to an agent; dataset=arithmetic lowers it
  stop: null  # strings that end a completion, and are its last words

train:
  steps: 24  # 0 only scores the model, as `rlexp eval` does
  epochs: null  # passes over the training rows, in place of steps
  batch_size: 4  # dataset rows per step
  minibatches: null  # GRPO: a step's groups are split into so many optimizer steps; null is 1, and 4 for dapo, gspo and cispo
  staleness: 0  # GRPO: step s trains on rollouts from the weights after step s - 1 - staleness
  lr: 5.0e-6  # suits the small default model; a 1B to 7B model wants about 1e-6
  warmup_steps: 2  # the rate rises linearly over these; below 1, a share of the steps
  schedule: constant  # after warm-up: constant, linear or cosine
  min_lr_ratio: 0.0  # the share of lr that linear and cosine fall toward
  optimizer: adamw  # or muon for the hidden matrices, with AdamW for the rest; the same lr suits both
  momentum: 0.95  # Muon
  weight_decay: 0.0
  betas: [0.9, 0.999]  # AdamW
  eps: 1.0e-8  # AdamW
  max_grad_norm: 1.0  # null never clips
  micro_batch_tokens: null  # in one forward pass; changes memory and speed, and only the rounding of the result; null suits the device
  max_length: null  # prompt plus completion, in tokens; null is the model's context
  activation_checkpointing: false  # recompute each layer in the backward pass, to save memory
  compile: false  # torch.compile for norms and feed-forward blocks; on a CPU it needs g++
  replay_routes: true  # with experts: the trainer sends each token to those that the generator chose
  router_loss_coef: null  # with experts: the balancing loss's weight; null is the model's own in SFT, else 0
  max_skipped_updates: 3  # in a row, for a loss or gradient that is not finite; one more stops the run

checkpoint:
  every: 50  # steps between checkpoints, plus the last step; 0 turns saving off
  keep: 2  # the newest ones; null keeps all
  keep_best: 0  # also keeps so many with the best held-out score; RUN/best names the best

eval:
  every: 12  # steps between evaluations, plus one first and one last; 0 turns them off
  temperature: 0.0  # 0 is greedy
  samples: 1  # per prompt; pass@k is given up to this k
  pass_reward: 1.0  # the least reward that counts as a pass
  pass_part: null  # the part of a sum of rewards that says what is right; null finds it
  patience: null  # ends the run after so many evaluations with no gain; null never does
  metric: null  # ranks runs and checkpoints: a name under validation/, such as reward/number; null is the usual score
  benchmarks: null  # sources that are only scored, each with a name, a path and any other dataset key
  prune: false  # a sweep runs its jobs in rounds, and stops those that are surely behind

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S_%f}
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S_%f}
  job:
    name: rlexp
    chdir: false
  callbacks:
    rlexp:
      _target_: rlexp.cli.app.Checks
  help:
    app_name: rlexp
    template: |
      Post-trains a language model, and shows that the parallel layout did not change the training.

        rlexp [KEY=VALUE ...]                      one run
        rlexp -m parallelism.tp_size=1,2           a sweep, which ends in a report
        rlexp +sweeps=NAME                         a saved sweep
        rlexp report DIR... [--metric NAME]        compare runs or sweeps
        rlexp prompts RUN [RUN]                    held-out prompts: never, always or newly solved
        rlexp runs [DIR]                           list runs, with their states and scores
        rlexp diff A B                             where two runs first part, and why
        rlexp resume=DIR [KEY=VALUE ...]           go on with a run or a sweep
        rlexp -m resume=SWEEP KEY=A,B,C            add the jobs that a sweep lacks
        rlexp export RUN OUT [--adapter]           a Hugging Face model folder, or a PEFT one
        rlexp eval [KEY=VALUE ...]                 score a model, an export or a checkpoint
        rlexp generate [KEY=VALUE ...] --out FILE  samples for every row, as JSONL
        rlexp serve [KEY=VALUE ...] [--port N]     a model, run or checkpoint behind OpenAI's API
        rlexp dashboard ENTITY                     publish a wandb dashboard
        rlexp doctor [KEY=VALUE ...]               check a model, layout and backend; say where they go wrong
        rlexp data [KEY=VALUE ...]                 rows as the model will see them, with counts and lengths
        rlexp plan [--gpu-memory GB] [KEY=VALUE]   the layout, its memory, and settings that fit

      == Groups: choose with GROUP=OPTION ==

      $APP_CONFIG_GROUPS
      == Settings: change with KEY=VALUE ==

      $CONFIG
      --hydra-help lists Hydra's own flags.
