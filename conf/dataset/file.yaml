path: null  # a file, a folder or a hub id
mix: null  # in place of a path: a list of sources, each with path, weight and any key of these
subset: null  # of a hub dataset or a folder that has several
split: train  # of a hub dataset or a folder
encoding: null  # of text files, such as gbk or cp1252; null is UTF-8, or what a byte-order mark says
generate: null  # a built-in task, made on the spot in place of a path
task: null  # reasoning-gym's name for it
task_args: null  # its options, such as {size: 5000, max_terms: 4}
prompt_key: null  # the prompt's column; null finds the usual names
answer_key: null  # the expected answer's column, or SFT's completion
chosen_key: null  # DPO's preferred response
rejected_key: null
image_key: null  # the column of pictures; null finds image and images, and false reads no pictures
# number, exact, math, regex, length, judge, model:ID, FILE.py:FUNCTION, or a sum: number+0.1*length.
reward: auto  # an environment's get_reward, or else number if every answer is plainly one
reward_pattern: null  # for regex
reward_format: auto  # what your function gets: text, messages, or auto for as the row is
reward_workers: null  # processes that each grade a group at a time; null gives your function the whole batch
reward_timeout: 60  # seconds for each group that a reward function is called on
reward_fallback: null  # the reward where a function fails; null stops the run
reward_devices: 1  # reserved for model:ID, each with a whole copy; 0 shares the trainer's first
judge:  # for reward=judge
  url: null  # an OpenAI-compatible address, such as http://localhost:8000/v1
  model: null  # the name that the server knows it by
  prompt: null  # with {completion}, and {prompt}, {answer} or any {column}; null asks for 0 to 1
  pattern: null  # a regular expression with a group around the score; null finds "Score: X"
  range: null  # [lowest, highest]; a score outside it is unreadable
  concurrency: 16  # requests at a time
  retries: 10  # after a 429, a 5xx, a lost connection, or no whole reply in reward_timeout seconds
  key_variable: null  # the environment variable with the key; null is OPENAI_API_KEY for OpenAI, and no key elsewhere
  request_args: null  # more of the request, such as {max_tokens: 512}; the temperature is 0
eval_path: null  # held-out rows of their own; null splits some off, whatever the seed
eval_subset: null  # of eval_path; null is dataset.subset if eval_path has that, and else none
eval_split: null  # held-out split of a hub dataset or a folder
eval_size: null  # held-out rows; null is all of their own, or a tenth of the dataset up to 64
eval_pick: unseen  # of their own rows: a sample of those not trained on, or the first as they stand
system_prompt: null
template: null  # the user's message, with {prompt} or any {column} filled in
chat_template: true  # false feeds prompts as plain text, as for a model that has no template
chat_template_kwargs: null  # such as {enable_thinking: false}
shuffle: true  # anew for each epoch
