"""Every number that decides a verdict, a place or a cause, each with its reason.

An error is the length of a row's difference over the length of the row, so 0.01 is 1%, or 40 dB.
"""

from statistics import NormalDist

# How often chance alone may get a healthy run accused. The explanations that are tried on it share this.
FALSE_ALARM_RATE = 0.01

# --- The paired test, in the logarithm of one error over another ---

# The standard errors by which an explanation must be nearer than its rival: 4, since some 300 share that rate.
DECISIVE_LEAD = round(NormalDist().inv_cdf(1 - FALSE_ALARM_RATE / 300), 1)
# How much one observation's gain varies by chance, at most: the top 20 logits of a 4-bit model come near it.
CHANCE_SPREAD = 0.5
# What all observations share is one sample of the noise, however many they are.
SHARED_NOISE = 0.02

# --- Noise floors ---

# An error above this many times its floor is a divergence. Healthy float32 runs reach 0.7, and HTP's about 1.
FACTOR = 2.5
# Runs of the reference with rounding. One is enough to pass, and nothing fails before all have been taken.
NOISE_SAMPLES = 3
# With recurrent layers, a token whose noise is over this many times the median has a floor of its own.
USUAL_NOISE_SPREAD = 3
# Then no other token's noise speaks for it, so more runs are taken before it fails.
RECURRENT_NOISE_SAMPLES = 12
# In a longer run the first of them takes only the few batches of tokens that have the largest errors.
FIRST_SAMPLE_TOKENS, FIRST_SAMPLE_BATCHES = 512, 3
# Until all are taken, a check's tolerance is wider by this factor: later ones raise SmolLM2's floors up to 1.5 times.
UNSAMPLED_MARGIN = 2.0
# Bits of mantissa that those runs keep. Kernels sum in other orders and approximate exp and rsqrt, so healthy backends
# are worse than their format's 23 and 10. With 9 bits, healthy SmolLM2 and Pythia on HTP reach twice the floor.
MANTISSA_BITS = {"float32": 19, "float16": 8}
# HTP's sigmoid is off by about this much however small it is, and so is a SiLU that it fuses with a convolution.
SIGMOID_ERROR = 0.0007
FUSED_SILU_ERROR = 0.008
# No floor is finer than float32's last bit, even where rounding happens to change nothing.
LEAST_FLOOR = 1e-7
# The error given to a row that holds NaN or infinity: above any floor.
NAN_ERROR = 10.0
# A calibration's ranges are wider than those of one short run, and its steps coarser.
CALIBRATION_HEADROOM = 2
# HTP's 4-bit MatMul is coarser than its 8-bit one: a healthy SmolLM2 shard is up to 3.4 floors off without this.
INT4_KERNEL_NOISE = 2.5
# Our layer-by-layer run and the model's own forward do the same sums, so they differ by float32's rounding alone.
SELF_CHECK_ERROR = 1e-3

# --- Coverage ---

# A check that shows errors of this size needs no trial with dead layers: a layer that adds less cannot cause garbage.
SHARP = 0.02
# The mean KL above which a run with no fault is degraded. Healthy w8a16 loses 0.02 to 0.05, and w4a16 0.25 or more.
MAX_KL = 0.2
# Rounding in float32 stays far below this KL, so more than that is never put down to precision.
FLOAT32_KL = 1e-3
# Calls with a wrong mask or cache that are also put to the reference, for each graph. More would show nothing new.
MAX_FAULTY_CALLS = 6

# --- Inputs ---

# Requantizing, by rounding or truncating, moves a value by up to one step. The rest is float32's own rounding.
REQUANTIZING_STEPS = 1.01
FLOAT32_SLACK = 1e-6
# Turning a key mixes two channels' errors, and it is rounded again: so many steps more for each shift.
ROTATION_STEPS = 2.5
# A host may keep a float cache or its tables in fp16: the relative error of rounding and truncating; the least value.
FP16_ROUNDING = 2.0**-11
FP16_TRUNCATION = 2 * FP16_ROUNDING
FP16_LEAST = 2.0**-24
# A host's embedding table may have been scaled in bfloat16, as the checkpoint is stored.
BFLOAT16_TRUNCATION = 2.0**-7
# cos and sin may be off by this many steps of their tensor, since truncating and a rounded scale add up.
TABLE_STEPS = 1.5
# Angles computed in float32 and in float64 differ by this much, and by this much more for each position.
TABLE_SLACK = 2e-5
TABLE_SLACK_PER_POSITION = 4e-7
# However coarse the tables, half a unit is another position id, or a quarter of the whole range.
MAX_TABLE_SLACK = 0.5
# A row of the tables stands for a position if no entry is further from that position's. 8-bit tables need 0.008.
SAME_POSITION = 0.02
# An offset read from keys must remove this share of their error, or it is a chance fit to some other fault.
OFFSET_GAIN = 0.8
# A mask shallower than this is no mask at all. Deeper ones are judged by their effect.
MIN_MASK_DEPTH = 2
# A column is open if it is this near the mask's highest value, or within this share of the mask's whole depth.
OPEN_DEPTH = 1
OPEN_SHARE = 0.25
# A score this low is blocked on purpose: it leaks nothing, and its saturation is no overflow.
BLOCKED_SCORE = -1e8
# The same in an fp16 subgraph, where blocked scores saturate near -65504.
BLOCKED_FP16_SCORE = -1e4

# --- Pictures, from 0 for black to 1 for white ---

# They are compared in squares of so many pixels a side. Ways of resizing differ in the finest, and hardly in the last.
PICTURE_SCALES = (1, 4, 16)
# Two decoders of one JPEG file differ by about one level of 255.
PICTURE_FLOOR = 1 / 255
# A picture that is padded to the encoder's proportions is made no larger than this.
LONGEST_PICTURE = 8192
# Pixels that correlate less than this with a picture, in every pair of colours, are not tried as a version of it.
LEAST_LIKENESS = 0.5
# A mean and a deviation are fitted only to a picture that varies by this many tolerances.
LINE_PICTURE_SPAN = 2
# No model divides one colour by this many times more than another. Swapped colours can look like such a line.
UNEVEN_DEVIATIONS = 1.5
# Pixels that seem to be divided by less than this were not divided by 255.
UNDIVIDED_DEVIATION = 0.01

# --- Samplers ---

# What people set on purpose, with some room. Top-k is fitted, and top-p only makes likely tokens likelier.
ORDINARY_TEMPERATURES = (0.1, 0.2, 0.35, 0.5, 0.7, 0.85, 1.0, 1.2, 1.4)
ORDINARY_PENALTIES = (1.1, 1.2, 1.3)
HOT_TEMPERATURES = (1.7, 2.0, 2.5, 3.0, 5.0, 10.0, 20.0)

# --- Reading a history ---

# Votes on which rows are real. Any one tensor may be the faulty one, so any two outvote a third. The mask says most.
MASK_VOTE = 3.0
IDS_VOTE = 2.5
ROPE_VOTE = 2.0
NEXT_STEP_VOTE = 2.0
# Rows of the tables that are nearer than this hold one position; 8-bit rounding stays below it.
SAME_ROPE_ROW = 1e-2
# Two steps of the tables are equally long within this share, which also covers 8-bit rounding.
SAME_ROPE_STEP = 0.02
# A run of equal ids that is longer than this is padding, and hardly text.
LONGEST_REPEAT = 2
# Where a dump leaves the padding or a new conversation open, at most this many readings are tried.
MAX_READINGS = 8
# A slot holds a token if its key or value is this near. 8-bit rounding stays far below, and other tokens above.
SAME_CACHED = 0.15
# A first-layer value this near a token's own gives that token away, even through 4-bit weights.
SAME_TOKEN = 0.5
# Of float32 outputs, fp16 arithmetic leaves the low bits empty in all, and float32 in almost none.
FLOAT32_SHARE = 0.5
# ONNX Runtime ran a dump if it gives this share of the very same codes here.
SAME_CODES = 0.98

# --- Another basis ---

# A recipe changes a tensor by more than this. Less is left to the checks for faults.
LEAST_RECIPE = 0.05
# The largest error of a healthy first layer, by the bits of its weights: None is float, with any edges.
FIRST_LAYER_NOISE = {None: 0.06, 8: 0.08, 4: 0.35}
# A map that leaves less than this is exact: on activations in float, and on an embedding table of 8 bits or more.
EXACT_MAP = 2e-3
EXACT_TABLE = 0.05
# A map must shrink the error this many times to be believed.
GAIN = 3
# A map replaces a simpler one if it shrinks the error this many times: one with few numbers, and a whole matrix.
SIMPLE_MAP_GAIN = 1.3
FREE_MAP_GAIN = 2.0
# A fit says nothing unless there are so many tokens.
LEAST_ROWS_TO_FIT = 4
# With this many rows for each channel, a fitted map holds for other rows too.
ROWS_FOR_A_MAP = 1.5
# A map that stretches one direction this many times more than another would blow up the noise.
WORST_CONDITION = 1e3
# For a model whose weights cannot be rewritten: the dB below which a hidden state is unrelated to PyTorch's.
UNRELATED_DECIBELS = 3
# The error of the logits below which such shards still compute the model: in float, and quantized.
ROTATED_FLOAT_ERROR = 0.02
ROTATED_QUANTIZED_ERROR = 0.3

# --- Quantized weights ---

# Other recipes move weights up to this many times as far as rounding to nearest, and smoothing moves outputs so too.
RECIPE_ALLOWANCE = 2.0

# --- The direction of an error ---

# A healthy block's share lies this near 1: rounding shrinks each of its matrices a little.
BLOCK_BAND = 0.3
# Beyond that, it must be off by this many standard errors.
BLOCK_SPREADS = 3
# Attention may be softer still, by this many times the error of its values. SmolLM2 in blocks of 4 bits reaches 0.8.
SOFTENING = 2.0
# But only while this share of its pattern is left. There it is over 0.6, and with scrambled queries below 0.2.
LEAST_PATTERN = 0.4
# Logits that stand in for the last hidden state, which no shard shows.
SAMPLED_LOGITS = 256
# A run with fewer tokens than this is followed by one on some prose, if blocks are too faint or a basis too loose.
ENOUGH_TOKENS = 96

# --- Loss ---

# The share of a row that its limits must cut off to count. Less is what any calibration leaves on new text.
NOTABLE_CLIPPING = 0.15
# Inside bare binaries it cannot be seen. So errors below that size are tolerated in one token, or this share of them.
CLIPPED_TOKENS = 0.1
# Clipping beyond this is a finding even where this prompt's logits get away with it.
GRAVE_CLIPPING = 0.5
# An activation is coarse if its step is over this share of its usual values: rounding then adds 1% of noise.
COARSE_STEP = 0.035
# Simulated rounding accounts for the loss if it gives this share of the KL; it leaves out a graph's inner steps.
SIMULATED_KL_SHARE = 1 / 3

# --- Placing a fault ---

# Once a fault is certain, errors this many times their floor count as its beginning.
ONSET = 1.25
# A tensor or matrix further away than this is not a version of the same thing. Unrelated ones are 1.4 apart.
UNRELATED = 0.7
# A graph's tensor is a module's input if it is this near, which leaves room for a faint fault before it.
SAME_INPUT = 0.2

# --- Proving a cause ---

# A value with fewer digits is reported if its residual is no more than this many times the best fit's.
TIDY_ALLOWANCE = 1.5
# After this many kinds of weight differ in no orderly way, the search stops: it may be another checkpoint.
MANY_WEIGHTS = 4
# No model stretches RoPE further. A factor without limit would mimic a position that is stuck at 0.
LARGEST_ROPE_FACTOR = 1024.0
# A cached row that went through another tensor is the same within this share of its values: fp16, twice truncated.
SAME_ROW = 2.0**-9
# A line fitted to codes is itself off by up to a step, so it is allowed this many: for a cache, hidden state, table.
LINE_CACHE_STEPS = 1.5
LINE_HIDDEN_STEPS = 2
LINE_TABLE_STEPS = 3
LINE_SLACK = 1e-4
# A line fits anything that hardly varies, so the values must span this many tolerances: a cache's, and others.
LINE_CACHE_SPAN = 6
LINE_SPAN = 20
# A row with this share of its values right is that row, damaged. Below it, it is another row.
MOSTLY_RIGHT = 0.9
# A move along the channels that restores less than this share could be chance.
LEAST_RESTORED = 0.6
# A mask with more runs of open columns than the past, the new tokens and one hole is noise, not miscounting.
MOST_MASK_RUNS = 3
# Masks have a value for open, one for blocked, and perhaps one for blocked twice.
MOST_MASK_LEVELS = 3
# Bytes read as another float type give the right values within fp16's error; as codes, with this correlation.
MISREAD_ERROR = 2e-3
MISREAD_CORRELATION = 0.99999
# A fitted RoPE base this near the model's is the model's: what is wrong then is the scaling.
SAME_THETA = 0.02
# A fitted RoPE base this near 1 is 1.
THETA_OF_ONE = 0.01
# Fewer values than this can fit another type by chance.
LEAST_MISREAD_VALUES = 4

# --- Repairs ---

# A repair helped if the KL, or the worst error's square, fell to this share. Less is within a rerun's spread.
HELPFUL_KL_SHARE = 0.5

# --- `fix` ---

# A change that leaves its finding in place is kept if it lowers the KL to this share.
KEPT_KL_SHARE = 0.9
# A range is widened if it cuts off this share of a row, and then by this factor more, for other text.
WORTH_WIDENING = 0.01
WIDENING_HEADROOM = 1.25

# --- `diff`, which has no reference to measure floors with ---

# dB at which outputs are the same. These lie below what healthy SmolLM2 runs accumulate.
SAME_DECIBELS = {"float32": 70.0, "float16": 25.0}
# Two healthy runs of quantized graphs can be as far apart as this. Between the two, nothing can be said.
QUANTIZED_DECIBELS = 5.0
# Requantizing moves a value by up to this many steps between two hosts.
DIFF_STEPS = 2
# Two builds begin to part where their agreement falls by this many dB in one layer. Rounding alone adds up more slowly.
STEEP_FALL = 6.0
# A KL below this is float32's own rounding, and makes neither build the nearer one.
NO_KL = 1e-7
# Two hosts' tables may differ as fp16 and float32 do.
SAME_TABLES = 1e-3

# --- `audit`, in nats unless said ---

# Healthy 4-bit models sample tokens this far below the top one, so no single token may count for more.
WORST_SURPRISE = 14.0
# A wrong prompt shows in how an answer starts, so only this many tokens are weighed.
WEIGHED_TOKENS = 96
# No wrong guess makes this many tokens in a row the top choice.
SIGNATURE_TOKENS = 12
# With fewer misses than this, the correct prompt may be right and only quantized.
SIGNATURE_MISSES = 3
# Healthy 4-bit text has favoured another RoPE theta by 11, so a subtle cause is confirmed only beyond this lead.
CHANCE_LEAD = 20.0
# Under its true explanation an output is no more surprising, for each token, than the model's entropy plus this.
TYPICAL_EXCESS = 0.5
# Text with a smaller share of distinct tokens is likely under almost any prompt.
TELLING_SHARE = 1 / 3
# Sampling from a 4-bit model is this much more surprising for each token than the entropy. Garbage is far more.
USUAL_EXCESS = 2.5
# Surprise that runs this far ahead of that fits no explanation.
MISFIT = 24.0
# A start of more tokens than this is worth explaining, even if garbage follows.
GOOD_START_TOKENS = 3
# The cost of supposing a length cap, and the fewest tokens at which any runtime has one.
CAP_SURPRISE = 2.0
SHORTEST_CAP_TOKENS = 8
# White space is tokenized in another way where the token is this surprising.
RESPELLING_SURPRISE = 3
# A loop is at least this many tokens and turns: lists and refrains repeat less.
LOOP_TOKENS = 24
LOOP_TURNS = 3
# No word has more letters than this, so text with no space has lost them, unless it is a list of this many lines.
LONGEST_WORD = 40
LIST_LINES = 5
