"""Every setting that RLlib has, by what it means for a policy's outputs.

A test fails when the installed Ray has one that is missing here. Read what RLlib does with it, add it, and raise
`NEWEST_RAY`.
"""

NEWEST_RAY = (2, 61)


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Read from the config, or from the connectors, spaces and model settings that RLlib saved because of it.
APPLIED = _words("""
    _env_to_module_connector _module_to_env_connector add_default_connectors_to_env_to_module_pipeline
    add_default_connectors_to_module_to_env_pipeline normalize_actions clip_actions clip_rewards observation_filter
    enable_connectors preprocessor_pref _is_atari is_atari _disable_preprocessor_api _disable_action_flattening
    _model_config model policy_model_config q_model_config hiddens dueling num_atoms v_min v_max twin_q vf_share_layers
    n_critics n_quantiles categorical_distribution_temperature enable_rl_module_and_learner
    enable_env_runner_and_connector_v2 observation_space action_space policies policy_mapping_fn env env_config input
    input_ _enable_rl_module_api
""")
# Refused by name for the values that cannot be reproduced.
CHECKED = _words("""
    framework framework_str env_runner_cls _rl_module_spec exploration_config observation_fn sample_collector noisy
    _use_beta_distribution use_state_preprocessor _learner_connector prelearner_class offline_data_class class
""")

# Evaluation runs beside training, on copies of the policy.
_EVALUATION = _words("""
    _set_off_policy_estimation_methods always_attach_evaluation_results broadcast_offline_eval_runner_states
    callbacks_on_evaluate_end callbacks_on_evaluate_offline_end callbacks_on_evaluate_offline_start
    callbacks_on_evaluate_start callbacks_on_offline_eval_runners_recreated custom_async_evaluation_function
    custom_eval_function custom_evaluation_function custom_resources_per_offline_eval_runner
    dataset_num_iters_per_eval_runner enable_async_evaluation evaluation_auto_duration_max_env_steps_per_sample
    evaluation_auto_duration_min_env_steps_per_sample evaluation_config evaluation_duration evaluation_duration_unit
    evaluation_error_after_n_consecutive_skips evaluation_force_reset_envs_before_iteration evaluation_interval
    evaluation_num_env_runners evaluation_num_episodes evaluation_parallel_to_training evaluation_sample_timeout_s
    evaluation_unhealthy_workers_timeout_s ignore_offline_eval_runner_failures in_evaluation input_evaluation
    max_num_offline_eval_runner_restarts max_requests_in_flight_per_offline_eval_runner num_cpus_per_offline_eval_runner
    num_gpus_per_offline_eval_runner num_offline_eval_runners off_policy_estimation_methods
    offline_eval_batch_size_per_runner offline_eval_rl_module_inference_only offline_eval_runner_class
    offline_eval_runner_health_probe_timeout_s offline_eval_runner_restore_timeout_s offline_evaluation_duration
    offline_evaluation_interval offline_evaluation_parallel_to_training offline_evaluation_timeout_s
    offline_evaluation_type offline_loss_for_module_fn ope_split_batch_by_episode restart_failed_offline_eval_runners
    validate_offline_eval_runners_after_construction
""")
# Metrics, logs and files. Callbacks count as part of the env, as its wrappers do.
_REPORTING = _words("""
    _use_msgpack_checkpoints callbacks callbacks_class callbacks_on_algorithm_init callbacks_on_checkpoint_loaded
    callbacks_on_env_runners_recreated callbacks_on_environment_created callbacks_on_episode_created
    callbacks_on_episode_end callbacks_on_episode_start callbacks_on_episode_step callbacks_on_sample_end
    callbacks_on_train_result checkpoint_trainable_policies_only collect_metrics_timeout export_native_model_files
    keep_per_episode_custom_metrics log_gradients log_level log_sys_usage logger_config logger_creator
    metrics_episode_collection_timeout_s metrics_num_episodes_for_smoothing metrics_smoothing_episodes
    min_sample_timesteps_per_reporting min_time_s_per_reporting min_train_timesteps_per_reporting monitor output
    output_compress_columns output_config output_filesystem output_filesystem_kwargs output_max_file_size
    output_max_rows_per_file output_write_episodes output_write_method output_write_method_kwargs
    output_write_remaining_data render_env sampler_perf_stats_ema_coef stats_cls_lookup store_buffer_in_checkpoints
""")
# Which recorded steps an offline algorithm learns from.
_DATA = _words("""
    actions_in_input_normalized dataset_num_iters_per_learner ignore_final_observation input_compress_columns
    input_config input_filesystem input_filesystem_kwargs input_read_batch_size input_read_episodes input_read_method
    input_read_method_kwargs input_read_sample_batches input_read_schema input_spaces_jsonable iter_batches_kwargs
    map_batches_kwargs materialize_data materialize_mapped_data offline_sampling postprocess_inputs
    prelearner_buffer_class prelearner_buffer_kwargs prelearner_module_synch_period
    prelearner_use_recorded_module_states shuffle_buffer_size
""")
# Where and how fast things run, and what happens when they fail.
_RESOURCES = _words("""
    _dont_auto_sync_env_runner_states _env_runners_only _fake_gpus broadcast_env_runner_states
    create_env_on_local_worker create_local_env_runner custom_resources_for_main_process custom_resources_per_env_runner
    custom_resources_per_learner delay_between_env_runner_restarts_s eager_max_retraces eager_tracing
    enable_tf1_exec_eagerly env_runner_health_probe_timeout_s env_runner_restore_timeout_s
    env_runner_state_server_max_concurrency extra_python_environs_for_driver extra_python_environs_for_worker
    ignore_env_runner_failures learner_queue_size learner_queue_timeout local_gpu_idx local_tf_session_args
    max_num_env_runner_restarts max_requests_in_flight_per_aggregator_actor max_requests_in_flight_per_aggregator_worker
    max_requests_in_flight_per_env_runner max_requests_in_flight_per_learner merge_env_runner_states
    num_aggregation_workers num_aggregator_actors_per_learner num_consecutive_env_runner_failures_tolerance
    num_cpus_for_main_process num_cpus_per_env_runner num_cpus_per_learner num_env_runners num_envs_per_env_runner
    num_gpu_loader_threads num_gpus num_gpus_per_env_runner num_gpus_per_learner num_learners num_multi_gpu_tower_stacks
    placement_strategy policy_map_cache policy_map_capacity policy_states_are_swappable remote_env_batch_wait_ms
    remote_worker_envs restart_failed_env_runners restart_failed_sub_environments sample_timeout_s simple_queue_size
    sync_filters_on_rollout_workers_timeout_s target_worker_clipping tf_session_args timeout_s_aggregator_manager
    timeout_s_sampler_manager torch_compile_learner torch_compile_learner_dynamo_backend
    torch_compile_learner_dynamo_mode torch_compile_learner_what_to_compile torch_compile_worker
    torch_compile_worker_dynamo_backend torch_compile_worker_dynamo_mode torch_ddp_kwargs update_worker_filter_stats
    use_env_runner_state_server use_worker_filter_stats validate_env_runners_after_construction worker_cls
    worker_side_prioritization worker_index __policy_id __stdout_file__ __stderr_file__
""")
# How much experience is gathered, and how it is kept. Exploring leaves the greedy action as it is.
_SAMPLING = _words("""
    _prior_exploration_config action_mask_key auto_wrap_old_gym_envs batch_mode buffer_size
    circular_buffer_iterations_per_batch circular_buffer_num_batches compress_observations count_steps_by
    create_env_on_driver disable_env_checking env_task_fn episode_lookback_horizon episodes_to_numpy epsilon explore
    fake_sampler gym_env_vectorize_mode min_iter_time_s min_sample_timesteps_per_iteration min_time_s_per_iteration
    min_train_timesteps_per_iteration minibatch_buffer_size prioritized_replay prioritized_replay_alpha
    prioritized_replay_beta prioritized_replay_eps replay_batch_size replay_buffer_config replay_buffer_num_slots
    replay_mode replay_proportion replay_sequence_length rollout_fragment_length seed synchronize_filters
    timesteps_per_iteration use_circular_buffer
""")
# Losses, optimisers and bookkeeping, whose whole effect lies in the saved weights.
_LEARNING = _words("""
    _deterministic_loss _disable_execution_plan_api _disable_initialize_loss_from_dummy_batch
    _is_frozen _is_online _learner_class _lr_vf _per_module_overrides _separate_vf_optimizer _skip_learners
    _tf_policy_handles_more_than_one_loss _torch_grad_scaler_class _torch_lr_scheduler_classes
    _train_batch_size_per_learner _validate_config actor_lr adam_epsilon add_default_connectors_to_learner_pipeline
    algo_class algorithm_config_overrides_per_module alpha_lr bc_iters bc_logstd_coeff before_learn_on_batch beta
    broadcast_interval burn_in_len burnin_len clip_param critic_lr decay deterministic_backup double_q entropy_coeff
    entropy_coeff_schedule expectile gamma grad_clip grad_clip_by initial_alpha kl_coeff kl_target lagrangian
    lagrangian_thresh lambda lambda_ learner_config_dict learning_starts lr lr_schedule min_q_weight minibatch_size
    momentum moving_average_sqd_adv_norm_start moving_average_sqd_adv_norm_update_rate n_step never_skip_update
    num_actions num_epochs num_steps_sampled_before_learning_starts opt_type optimization optimizer policies_to_train
    sgd_minibatch_size shuffle_batch_per_epoch sigma0 simple_optimizer target_entropy target_network_update_freq
    target_update_frequency tau td_error_loss_fn temperature top_quantiles_to_drop_per_net torch_skip_nan_gradients
    train_batch_size train_batch_size_per_learner training_intensity use_critic use_gae use_kl_loss value_lr
    vf_clip_param vf_coeff vf_loss_coeff vtrace vtrace_clip_pg_rho_threshold vtrace_clip_rho_threshold
""")
HARMLESS = _EVALUATION | _REPORTING | _DATA | _RESOURCES | _SAMPLING | _LEARNING
ALGORITHM = APPLIED | CHECKED | HARMLESS

# Handed to RLlib's own catalog, which builds the network from them.
_MODEL_APPLIED = _words("""
    fcnet_hiddens fcnet_activation fcnet_use_layernorm conv_filters conv_activation head_fcnet_hiddens
    head_fcnet_activation head_fcnet_use_layernorm post_fcnet_hiddens post_fcnet_activation fusionnet_hiddens
    fusionnet_activation free_log_std log_std_clip_param no_final_linear vf_share_layers use_lstm lstm_cell_size
    lstm_use_prev_action lstm_use_prev_reward encoder_latent_dim _time_major _disable_preprocessor_api
    _disable_action_flattening twin_q dueling num_atoms v_min v_max n_critics n_quantiles custom_model
    custom_model_config use_attention attention_num_transformer_units attention_dim attention_num_heads
    attention_head_dim attention_memory_inference attention_position_wise_mlp_dim
    attention_use_n_prev_actions attention_use_n_prev_rewards
""")
# Refused by name when set.
_MODEL_CHECKED = _words("""
    custom_action_dist custom_preprocessor
""")
# For training, for the env's wrappers, or for what is refused anyway. Initialisers are dropped by their name.
_MODEL_HARMLESS = _words("""
    max_seq_len double_q epsilon top_quantiles_to_drop_per_net always_check_shapes lstm_use_prev_action_reward
    _use_default_native_models framestack dim grayscale zero_mean attention_memory_training attention_init_gru_gate_bias
    num_actions std_init
""")
MODEL = _MODEL_APPLIED | _MODEL_CHECKED | _MODEL_HARMLESS

# The old stack's exploration classes that take the distribution's mode when they do not explore.
EXPLORATIONS = _words("""
    StochasticSampling SoftQ EpsilonGreedy PerWorkerEpsilonGreedy GaussianNoise PerWorkerGaussianNoise
    OrnsteinUhlenbeckNoise PerWorkerOrnsteinUhlenbeckNoise ParameterNoise Random Curiosity RE3
""")
# Those that choose in a way of their own.
REFUSED_EXPLORATIONS = _words("""
    Exploration SlateEpsilonGreedy SlateSoftQ ThompsonSampling UpperConfidenceBound
""")
# The first three are applied. The rest set the noise, or a bonus on the reward.
EXPLORATION = _words("""
    type temperature sub_exploration random_timesteps initial_epsilon final_epsilon warmup_timesteps epsilon_timesteps
    epsilon_schedule stddev initial_scale final_scale scale_timesteps scale_schedule ou_theta ou_sigma ou_base_scale
    initial_stddev feature_dim feature_net_config inverse_net_hiddens inverse_net_activation forward_net_hiddens
    forward_net_activation beta eta lr embeds_dim encoder_net_config beta_schedule rho k_nn
""")
# The arguments of the connectors that have a step here. All but the last two are applied.
CONNECTOR = _words("""
    multi_agent agent_ids keys_to_remove de_mean_to_zero de_std_to_one clip_by_value n_prev_actions n_prev_rewards
    num_frames normalize_actions clip_actions update_stats as_learner_connector
""")
