"""The keywords of `api`, for editors. Do not edit: `python -m vision_recipes._keywords` writes it."""

# ruff: noqa: E501
# fmt: off
from collections.abc import Sequence
from typing import Literal, TypedDict

from ._calling import Text


class _Config(TypedDict, total=False):
    config: Text | None
    epochs: int
    batch_size: int | None
    effective_batch_size: int | None
    accum_iter: int
    resume: Text | bool | None
    start_epoch: int | None
    eval: bool
    eval_interval: int
    eval_steps: int | None
    best_metric: Text | None
    patience: int | None
    max_steps: int | None
    max_hours: float | None
    on_nonfinite: Literal["stop", "skip"]
    max_skipped: int
    ckpt_interval: int
    ckpt_steps: int | None
    ckpt_minutes: float | None
    keep_last: int | None
    keep_every: int | None
    keep_best: int
    log_dir: Text | None
    log_interval: int
    wandb: bool
    wandb_project: Text
    compile: bool
    fsdp: bool
    activation_checkpointing: bool
    sync_bn: bool


class _Plugin(TypedDict, total=False):
    plugin: Text | Sequence[Text] | None


class _Device(TypedDict, total=False):
    device: Text | None
    precision: Literal["auto", "fp32", "tf32", "bf16", "fp16"]
    nproc: int
    xla: bool
    spmd: bool
    tensor_parallel: int
    xla_debug: bool
    dist_url: Text
    dist_on_itp: bool
    world_size: int | None
    local_rank: int | None


class _Images(TypedDict, total=False):
    images: Text | None
    path_column: Text | None
    encoding: Text | None
    num_workers: int | None
    pin_mem: bool
    max_cache_gb: float | None


class _IgnoreExif(TypedDict, total=False):
    ignore_exif: bool
    bands: int | Sequence[int] | None
    frame: int | None


class _Dataset(TypedDict, total=False):
    dataset: Literal["auto", "cifar10", "cifar100", "mnist", "fashion_mnist", "stl10"]


class _Masks(TypedDict, total=False):
    masks: Text | None
    table: Text | None
    mirror: Text | None
    in_chans: int | None
    label_column: Text | None
    label_key: Text | None
    blank: Literal["missing", "negative"] | None
    lenient_data: bool
    group_column: Text | None
    ignore_groups: bool


class _ValShare(TypedDict, total=False):
    val_share: float
    hold_out: bool
    split_seed: int
    split_from: Text | Sequence[Text] | None
    score_training_images: bool
    cache: bool
    cache_side: int
    shuffle_shards: int | None
    index_first: bool
    device_augment: bool


class _TrainImages(TypedDict, total=False):
    train_images: int | None


class _MaxUnreadable(TypedDict, total=False):
    max_unreadable: float


class _CacheDir(TypedDict, total=False):
    cache_dir: Text | None


class _Seed(TypedDict, total=False):
    seed: int


class _OutputDir(TypedDict, total=False):
    output_dir: Text | None


class _Overwrite(TypedDict, total=False):
    overwrite: bool


class _Lr(TypedDict, total=False):
    lr: float | None
    blr: float
    min_lr: float
    warmup_epochs: float
    schedule: Literal["cosine", "linear"]
    weight_decay: float
    clip_grad: float | None
    model: Text | None
    default_model: Text
    patch_size: int | None
    embed_dim: int | None
    depth: int | None
    no_k_bias_in_vit: bool | None
    model_fields: Text | Sequence[Text] | None
    optimizer: str


class _Mean(TypedDict, total=False):
    mean: float | Sequence[float] | None
    std: float | Sequence[float] | None


class _FullPrecision(TypedDict, total=False):
    full_precision: bool | None


class _InputSize(TypedDict, total=False):
    input_size: int | Sequence[int] | None


class _NumHeads(TypedDict, total=False):
    num_heads: int | None


class _DecoderNumHeads(TypedDict, total=False):
    decoder_num_heads: int | None


class _MaskRatio(TypedDict, total=False):
    mask_ratio: float | None


class _Init(TypedDict, total=False):
    init: Text | None


class _ProbeInterval(TypedDict, total=False):
    probe_interval: int | None


class _ProbeImages(TypedDict, total=False):
    probe_images: int
    val_images: int


class _MinCrop(TypedDict, total=False):
    min_crop: float


class _Flip(TypedDict, total=False):
    flip: bool


class _Smoothing(TypedDict, total=False):
    smoothing: float
    reprob: float
    remode: Literal["pixel", "rand", "const"]
    recount: int
    resplit: bool
    mixup: float
    cutmix: float
    cutmix_minmax: float | Sequence[float] | None
    mixup_prob: float
    mixup_switch_prob: float
    mixup_mode: Literal["batch", "pair", "elem"]
    aa: Text | None
    color_jitter: float | None
    model_ema: bool
    model_ema_decay: float


class _Finetune(TypedDict, total=False):
    finetune: Text | None
    balance: bool
    random_weights: bool


class _GlobalPool(TypedDict, total=False):
    global_pool: bool | None
    nb_classes: int | None
    crop_pct: float | None
    flip_eval: bool
    dist_eval: bool
    lr_find: bool


class _DropPath(TypedDict, total=False):
    drop_path: float


class _Task(TypedDict, total=False):
    task: str | None


class _LoraRank(TypedDict, total=False):
    lora_rank: int | None


class _LayerDecay(TypedDict, total=False):
    layer_decay: float


class _CacheFeatures(TypedDict, total=False):
    cache_features: bool


class _BackboneLrScale(TypedDict, total=False):
    backbone_lr_scale: float
    color_jitter: float


class _IgnoreIndex(TypedDict, total=False):
    ignore_index: int | None


class _ExtractorWeights(TypedDict, total=False):
    extractor_weights: Text | None


class _Minutes(TypedDict, total=False):
    minutes: float


class _Checkpoint(TypedDict, total=False):
    checkpoint: Text | Sequence[Text] | None
    public: Text | Sequence[Text] | None


class _Output(TypedDict, total=False):
    output: Text


class _Weights(TypedDict, total=False):
    weights: Text | None


class _BatchSize(TypedDict, total=False):
    batch_size: int


class _Num(TypedDict, total=False):
    num: int


class Pretrain(_Config, _Plugin, _Device, _Images, _IgnoreExif, _Dataset, _Masks, _ValShare, _TrainImages, _MaxUnreadable, _CacheDir, _Seed, _OutputDir, _Overwrite, _Lr, _Mean, _FullPrecision, _InputSize, _NumHeads, _DecoderNumHeads, _MaskRatio, _Init, _ProbeInterval, _ProbeImages, _MinCrop, _Flip, total=False):
    decoder_embed_dim: int | None
    decoder_depth: int | None
    decoder_downsampling: int | None
    pred_downsampling: int | None
    cross_decoder: bool | None
    pred_share: float | None
    norm_pix_loss: bool | None
    target: str | None
    visible_weight: float | None
    mask_downsampling: int | None
    masking: str | None
    stage_sizes: int | Sequence[int] | None
    stage_ends: float | Sequence[float] | None
    max_crop: float
    use_byol_crop: bool
    largest_batch: bool | None


class Finetune(_Config, _Plugin, _Device, _Images, _IgnoreExif, _Dataset, _Masks, _ValShare, _TrainImages, _MaxUnreadable, _CacheDir, _Seed, _OutputDir, _Overwrite, _Lr, _Mean, _FullPrecision, _InputSize, _NumHeads, _MinCrop, _Flip, _Smoothing, _Finetune, _GlobalPool, _DropPath, _Task, _LoraRank, _LayerDecay, total=False):
    min_epoch_images: int
    min_augmented_images: int


class Linprobe(_Config, _Plugin, _Device, _Images, _IgnoreExif, _Dataset, _Masks, _ValShare, _TrainImages, _MaxUnreadable, _CacheDir, _Seed, _OutputDir, _Overwrite, _Lr, _Mean, _FullPrecision, _InputSize, _NumHeads, _MinCrop, _Flip, _Finetune, _GlobalPool, _DropPath, _Task, _CacheFeatures, total=False):
    probe: Literal["linear", "layers", "attentive", "knn"] | None
    knn_neighbours: int
    knn_temperature: float


class Distill(_Config, _Plugin, _Device, _Images, _IgnoreExif, _Dataset, _Masks, _ValShare, _TrainImages, _MaxUnreadable, _CacheDir, _Seed, _OutputDir, _Overwrite, _Lr, _Mean, _FullPrecision, _InputSize, _NumHeads, _Init, _ProbeInterval, _ProbeImages, _MinCrop, _Flip, _DropPath, _CacheFeatures, total=False):
    teacher: Text | None
    teacher_input_size: int | Sequence[int] | None
    teacher_min_side: int | None
    teacher_bands: int | Sequence[int] | None
    teacher_num_heads: int | None


class Adapt(_Config, _Plugin, _Device, _Images, _IgnoreExif, _Dataset, _Masks, _ValShare, _TrainImages, _MaxUnreadable, _CacheDir, _Seed, _OutputDir, _Overwrite, _Lr, _Mean, _FullPrecision, _InputSize, _NumHeads, _Init, _ProbeImages, _MinCrop, _Flip, _DropPath, _LoraRank, _BackboneLrScale, total=False):
    temperature: float
    tile_size: int | None


class Segment(_Config, _Plugin, _Device, _Images, _IgnoreExif, _Dataset, _Masks, _ValShare, _TrainImages, _MaxUnreadable, _CacheDir, _Seed, _OutputDir, _Overwrite, _Lr, _Mean, _FullPrecision, _InputSize, _NumHeads, _Flip, _Finetune, _DropPath, _LoraRank, _LayerDecay, _BackboneLrScale, _IgnoreIndex, total=False):
    freeze_backbone: bool
    lora_lr_scale: float
    backbone_muon: bool
    head: Literal["conv", "linear"] | None
    head_width: int | None
    max_window: int
    min_scale: float
    max_scale: float


class Cifar(_Config, _Plugin, _Device, _Images, _IgnoreExif, _Dataset, _Masks, _ValShare, _TrainImages, _MaxUnreadable, _CacheDir, _Seed, _OutputDir, _Overwrite, _Lr, _Mean, _FullPrecision, _InputSize, _NumHeads, _Smoothing, _Finetune, _GlobalPool, _DropPath, _Task, total=False):
    widths: int | Sequence[int] | None
    shift: int
    padding: Literal["zeros", "reflect"]
    flip: Literal["random", "alternating", "none"]
    momentum: float
    muon_momentum: float
    bias_lr: float
    head_lr: float


class Biggan(_Config, _Plugin, _Device, _Images, _IgnoreExif, _Masks, _ValShare, _TrainImages, _MaxUnreadable, _CacheDir, _Seed, _OutputDir, _Overwrite, _Init, _ExtractorWeights, total=False):
    dataset: Literal["auto", "cifar10", "cifar100", "mnist", "fashion_mnist", "stl10", "C10", "C100", "I32", "I64", "I128", "I256", "I32_hdf5", "I64_hdf5", "I128_hdf5", "I256_hdf5"]
    experiment_name: Text | None
    name_suffix: Text | None
    hashname: bool
    base_root: Text | None
    weights_root: Text | None
    logs_root: Text | None
    samples_root: Text | None
    config_from_name: bool
    load_weights: Text | None
    sv_log_interval: int
    log_G_spectra: bool
    log_D_spectra: bool
    skip_init: bool
    G_fp16: bool
    D_fp16: bool
    G_mixed_precision: bool
    D_mixed_precision: bool
    parallel: bool
    no_pin_memory: bool
    G_param: Text | None
    D_param: Text | None
    norm_style: Text
    num_G_SVs: int
    num_D_SVs: int
    num_G_SV_itrs: int
    num_D_SV_itrs: int
    which_train_fn: Text
    mybn: bool
    toggle_grads: bool
    pbar: Literal["mine", "tqdm"]
    logstyle: Text
    G_eval_mode: bool
    shuffle: bool
    load_in_mem: bool
    use_multiepoch_sampler: bool
    model: Literal["BigGAN", "BigGANdeep"]
    resolution: int | None
    G_ch: int
    D_ch: int
    G_depth: int
    D_depth: int
    D_thin: bool
    G_shared: bool
    shared_dim: int
    dim_z: int
    z_var: float
    hier: bool
    G_attn: Text
    D_attn: Text
    G_nl: Literal["relu", "inplace_relu"]
    D_nl: Literal["relu", "inplace_relu"]
    G_init: Literal["ortho", "N02", "xavier", "default"]
    D_init: Literal["ortho", "N02", "xavier", "default"]
    BN_eps: float
    SN_eps: float
    G_batch_size: int
    num_D_steps: int
    num_D_accumulations: int | None
    num_G_accumulations: int | None
    split_D: bool
    G_lr: float
    D_lr: float
    G_B1: float
    G_B2: float
    D_B1: float
    D_B2: float
    adam_eps: float
    G_ortho: float
    D_ortho: float
    augment: bool
    diffaugment: bool
    diffaugment_policy: Text | Sequence[Text] | None
    ema: bool
    ema_decay: float
    ema_start: int
    use_ema: bool
    accumulate_stats: bool
    num_standing_accumulations: int
    sample_every: int
    show_D_inputs: bool
    extractor: Literal["auto", "none", "inception", "dinov2"]
    num_inception_images: int
    real_split: Literal["train", "val"]
    which_best: Literal["FID", "IS"]
    no_fid: bool


class Suggest(_Plugin, _Device, _Images, _IgnoreExif, _Dataset, _Masks, _MaxUnreadable, _CacheDir, _Seed, _Overwrite, _Mean, _FullPrecision, _Task, _Minutes, _Checkpoint, _Output, total=False):
    val_data: Text | None
    count: int


class Fit(_Plugin, _Device, _Images, _IgnoreExif, _Dataset, _Masks, _ValShare, _TrainImages, _MaxUnreadable, _CacheDir, _Seed, _OutputDir, _Overwrite, _Mean, _FullPrecision, _Task, _Minutes, _Checkpoint, total=False):
    methods: Text | Sequence[Text] | None


class Embed(_Plugin, _Device, _Images, _IgnoreExif, _MaxUnreadable, _Overwrite, _Mean, _FullPrecision, _InputSize, _NumHeads, _DecoderNumHeads, _Output, _Weights, _BatchSize, total=False):
    pass


class Predict(_Plugin, _Device, _Images, _IgnoreExif, _MaxUnreadable, _Overwrite, _Mean, _FullPrecision, _InputSize, _NumHeads, _DecoderNumHeads, _Output, _Weights, _BatchSize, total=False):
    probabilities: bool
    overlays: bool


class Visualize(_Plugin, _Device, _Images, _IgnoreExif, _Seed, _Overwrite, _Mean, _FullPrecision, _InputSize, _NumHeads, _DecoderNumHeads, _MaskRatio, _Output, _Weights, _BatchSize, _Num, total=False):
    pass


class Sample(_Plugin, _Device, _Seed, _Overwrite, _Mean, _NumHeads, _DecoderNumHeads, _Output, _Weights, _BatchSize, _Num, total=False):
    classes: Text | Sequence[Text] | None
    layout: Literal["mixed", "sheet", "interpolation"]
    columns: int | None
    truncation: float | None
    z_var: float | None
    standing_stats: int | bool


class Export(_Plugin, _Overwrite, _Mean, _NumHeads, _DecoderNumHeads, _Weights, total=False):
    format: Literal["timm", "transformers", "safetensors", "onnx"]


class Fid(_Plugin, _Device, _IgnoreExif, _MaxUnreadable, _Seed, _ExtractorWeights, _BatchSize, total=False):
    extractor: Literal["inception", "dinov2"]
    max_real: int | None
    size: int | None


class CheckData(_Plugin, _Images, _IgnoreExif, _Dataset, _Masks, _Overwrite, _Task, _IgnoreIndex, _Output, total=False):
    manifest: Text | None
    strict: bool


class Sweep(_OutputDir, _Overwrite, total=False):
    pass


class Compare(_Overwrite, _Output, total=False):
    pass


class Baselines(_Plugin, _Device, _Images, _IgnoreExif, _Dataset, _Masks, _ValShare, _MaxUnreadable, _CacheDir, _OutputDir, _Overwrite, _Checkpoint, total=False):
    train_images: int | Sequence[int] | None
    seeds: int | Sequence[int] | None
    task: str
    metric: Text | None
    pretraining_minutes: float | Sequence[float] | None
    max_minutes: float
    finetune_config: Text
    scratch_config: Text
    fastnet_config: Text | None
    public_config: Text | None
    rate_factors: float | Sequence[float] | None
    fit_minutes: float
