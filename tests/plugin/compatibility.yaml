# The first cell of each row of docs/compatibility.md, in the page's order, and the tests that back the row.

"bf16, fp16, non-finite gradients":
  - test_bf16
  - test_fp16_with_a_scaler_that_overflows_on_one_shard
  - test_all_skip_a_step_whose_gradient_is_not_finite_on_one_shard
"Unused, frozen and tied parameters; `BackboneFinetuning`":
  - test_unused_and_frozen_parameters
  - test_tied_weights_and_parameter_groups
  - test_backbone_finetuning
"Schedulers, accumulation, your own `optimizer_step`, `is_last_batch`":
  - test_tied_weights_and_parameter_groups
  - test_reduce_lr_on_plateau
  - test_gradient_accumulation_scheduler
  - test_the_survivors_share_the_batches_evenly_and_keep_the_bits
  - test_one_survivor_takes_the_whole_shard_if_its_batches_depend_on_each_other
  - test_an_optimizer_step_of_the_users_with_gradient_noise
  - test_a_step_that_reads_the_trainers_position
"`WeightAveraging`, `StochasticWeightAveraging`":
  - test_weight_averaging
  - test_stochastic_weight_averaging
"`torch.compile`, activation checkpointing, transformers":
  - test_torch_compile
  - test_activation_checkpointing
  - test_a_kill_and_a_resume_change_nothing
  - test_distilgpt2_gives_the_same_hash_through_a_kill
"BatchNorm, spectral norm":
  - test_buffers_that_the_forward_pass_reads
"`ModelPruning`":
  - test_pruning_follows_ddp_and_keeps_its_bits
"Hooks that swap a layer, a function or an optimizer":
  - test_code_that_is_swapped_survives_only_from_a_start_hook
  - test_a_parameter_group_that_is_added_at_an_epochs_end
  - test_an_optimizer_that_is_replaced_at_an_epochs_end_is_named
"`on_train_batch_start` that edits the batch":
  - test_a_hook_that_edits_the_batch_behind_torchs_back
  - test_a_hook_that_edits_the_batch
  - test_a_lambda_callback_edits_the_batches_that_are_taken_over
"A step that reads its rank, or changes a teacher, a queue, a counter or a generator":
  - test_a_habit_is_seen_and_keeps_its_bits_through_kills_and_a_resume
  - test_a_change_that_first_comes_in_a_takeover
  - test_what_reaches_the_gradient_makes_the_run_wait
"A step that reads `is_global_zero`":
  - test_what_reaches_the_gradient_makes_the_run_wait
  - test_what_cannot_be_kept_is_said
"A step that returns `None`":
  - test_none_from_one_replicas_step_under_a_scaler_is_lightnings_error
"Manual optimisation":
  - test_by_default_a_gan_keeps_its_bits_through_kills_between_its_updates
  - test_a_gan
  - test_a_kill_between_a_gans_two_updates
  - test_a_gans_noise_differs_by_replica_and_a_resume_is_exact
  - test_accumulation_and_closures
  - test_a_backward_pass_that_bypasses_lightning_is_caught
"An `on_save_checkpoint` that changes the model":
  - test_a_hook_that_changes_the_weights_for_a_checkpoint_leaves_no_trace
"Weights that drift apart":
  - test_the_odd_one_out_is_healed_from_the_majority
  - test_divergence_without_a_majority_stops_the_run
  - test_a_corrupt_leader_heals_nobody_and_the_verdict_survives_a_resume
"Hardware that computes wrongly":
  - test_the_culprit_is_named_and_replaced_and_the_step_is_right
"Hooks":
  - test_collectives_in_every_hook_and_a_kill_in_each
"A replica's own attributes":
  - test_a_habit_is_seen_and_keeps_its_bits_through_kills_and_a_resume
  - test_what_hooks_set_needs_no_waiting
  - test_an_object_that_cannot_be_sent_to_a_replacement
  - test_what_is_too_large_or_not_plain_is_only_described
"No replacement comes":
  - test_with_no_replacement_on_its_way_the_run_goes_on_as_well_as_it_can
  - test_a_dropped_batch_ends_the_claim_at_once
  - test_a_replacement_that_is_on_its_way_is_awaited_beyond_the_timeout
'A step that needs every rank, or `batch_policy="wait"`':
  - test_a_step_that_needs_every_rank_ends_in_a_snapshot_and_75
  - test_a_plain_program_waits_if_told_to
'`batch_policy="elastic"` by choice':
  - test_a_collective_in_the_training_step
  - test_without_a_fault_it_is_ddp
  - test_missed_batches_are_saved_up_until_each_member_can_take_one
  - test_an_absence_costs_only_its_share
  - test_missed_batches_are_made_up_before_max_steps
  - test_a_replica_that_dies_while_it_makes_up_a_batch
  - test_the_backlog_survives_a_resume
  - test_each_batch_is_computed_once_or_given_up
  - test_what_the_epochs_last_step_misses_is_reported
  - test_batches_that_were_accumulated_locally_are_reported_with_their_replica
'`batch_policy="fixed"` where it cannot work':
  - test_the_fixed_policy_is_refused
  - test_the_fixed_policy_still_takes_over_and_says_what_that_costs
  - test_a_stream_that_cannot_work_is_refused
"DataModules, workers, reloaded loaders, `CombinedLoader`, batch limits":
  - test_prepare_data_ends_once_before_any_setup
  - test_loader_workers
  - test_combined_training_loaders
  - test_training_limits
  - test_reloaded_loaders
  - test_a_dataset_that_a_hook_changes_each_epoch
"A reloaded loader that depends on the model":
  - test_a_loader_is_built_again_from_what_it_was_first_built_from
  - test_a_loader_that_was_built_from_earlier_weights
"Custom samplers and batch samplers":
  - test_samplers
  - test_a_batch_sampler_around_the_users_distributed_sampler
"Random samplers and augmentation":
  - test_augmentation_depends_on_neither_workers_nor_faults
  - test_a_weighted_sampler
"Returning -1 from `on_train_batch_start`":
  - test_an_epoch_that_a_hook_cuts_short
"A dataset that opens or caches files as it is read":
  - test_the_number_of_a_cached_file_stays_with_its_process
  - test_a_lazy_dataset_that_workers_and_a_hook_read
"A dataset with a generator or a counter of its own":
  - test_a_counter_in_the_loaders_workers
  - test_a_habit_is_seen_and_keeps_its_bits_through_kills_and_a_resume
  - test_a_generator_in_the_loaders_workers
"Joining or resuming in mid-epoch":
  - test_seeking_into_ten_million_samples_loads_none_that_is_skipped
  - test_no_sample_is_loaded_twice_by_a_replacement_or_for_an_adopted_shard
"Streams: an `IterableDataset`, or a sampler that only its own rank can list":
  - test_a_stream_goes_on_where_the_others_are
  - test_a_stream_without_end
  - test_unequal_streams_end_with_the_shortest
  - test_a_replacement_that_joins_after_the_end_of_its_stream
  - test_a_stream_combined_with_a_map_style_loader
  - test_by_default_no_batch_of_a_stream_is_dropped
"A random stream, without `seed_everything`":
  - test_an_unseeded_stream_differs_by_rank_and_keeps_its_bits
"litdata, webdataset, Hugging Face datasets":
  - test_a_streaming_library
  - test_a_stream_that_a_replacement_cannot_repeat
"torchdata's `StatefulDataLoader`":
  - test_samplers
  - test_a_stateful_loader_that_shuffles
  - test_a_stateful_loader_resumes_without_reading_again
  - test_a_stateful_loader_through_kills
"`torch.distributed` in a step, such as in lightly's losses":
  - test_lightlys_losses
  - test_a_collective_that_first_comes_while_a_replica_is_missing
  - test_a_collective_of_one_rank_is_an_error_that_names_it
"In set-up and hooks":
  - test_collectives_in_every_hook_and_a_kill_in_each
  - test_a_first_collective_in_a_hook_that_finds_a_rank_missing
  - test_a_sampler_that_asks_for_the_default_group
"In a stream's `__iter__`":
  - test_a_stream_that_agrees_on_its_seed
  - test_a_kill_while_streams_agree_on_their_seed
"In an evaluation step":
  - test_scores_are_ddps
  - test_after_a_loss_all_start_again
  - test_predictions_hold_each_batch_once
"`async_op=True`, `isend`, `irecv`":
  - test_as_under_stock_gloo
  - test_wrong_arguments_are_refused_before_anything_is_sent
"`SyncBatchNorm`":
  - test_sync_batchnorm_converts_the_layers_for_the_fit_alone
"`self.all_gather` and the strategy's collectives":
  - test_collectives_equal_ddps_and_joiners_hear_earlier_broadcasts
  - test_collectives_cover_the_live_members
  - test_lightnings_collectives_keep_to_their_group
  - test_a_collective_of_one_rank_is_an_error
"`dist.broadcast(src=0)` of what `is_global_zero` has made":
  - test_objects_that_the_leader_sends_from_rank_zero
"`validate`, `test`, `predict`, torchmetrics":
  - test_each_sample_counts_once
  - test_each_sample_counts_once_through_kills
  - test_all_replicas_killed_during_test
  - test_combined_loader
  - test_a_loader_without_an_injected_sampler
  - test_validate_the_best_checkpoint_and_fit_again
  - test_predict_after_fit_equals_a_single_process
  - test_predict_with_an_order_of_the_users
  - test_metrics_equal_a_single_process
  - test_metrics_through_kills_in_validation
  - test_metrics_outlive_every_founder
  - test_the_caller_gets_the_whole_state
  - test_a_hook_that_counts_on_a_batch_gets_ddps_padding
"Evaluation streams":
  - test_each_sample_is_scored_once_although_a_replica_is_lost
  - test_a_split_validation_that_steers_training_follows_ddp_and_keeps_its_bits
  - test_a_whole_stream_needs_no_waiting_and_no_peer
"A `DataLoader` subclass with its own `__iter__`":
  - test_each_sample_is_scored_once_although_a_replica_is_lost
  - test_each_sample_is_predicted_once
"Validation intervals, limits and sanity checks":
  - test_validation_intervals_and_limits
  - test_validation_inside_an_accumulation_window
  - test_validation_by_time
  - test_kills_in_the_sanity_check_and_around_swapped_weights
"Gathering in an evaluation's epoch end hook":
  - test_kills_between_the_gathers_of_an_end_hook
  - test_the_leaders_own_part_of_an_end_hook_is_redone
  - test_a_gather_too_late_to_repeat_says_what_it_lacks
  - test_validation_copies_only_the_weights_that_a_hook_writes_to
"A validation that steers training by what each replica has collected":
  - test_a_validation_that_steers_training_by_what_each_replica_has_seen
  - test_a_validation_that_only_reports_needs_no_waiting
  - test_a_score_that_only_the_leader_computes
"`BasePredictionWriter`":
  - test_prediction_writer
"`self.log`":
  - test_logged_values_equal_ddps
  - test_a_mean_is_not_scaled_by_the_number_alive
  - test_ranks_that_log_different_keys_get_a_result
  - test_a_synced_step_value_of_one_rank_is_an_error_that_names_it
"torchmetrics in `training_step`":
  - test_a_training_metric_lacks_the_dead_replicas_share_unless_the_run_waits
  - test_compute_in_a_training_step_does_not_spoil_the_epochs
"`ModelCheckpoint`":
  - test_top_k_and_a_link_to_the_last
  - test_two_leaders_are_lost_with_writes_pending_and_the_third_is_a_joiner
  - test_a_write_that_fails_ends_the_run_with_its_cause
  - test_checkpoints_survive_a_leader_killed_while_saving
  - test_checkpoints_survive_a_leader_killed_while_removing
"`OnExceptionCheckpoint`, `save_on_exception`":
  - test_a_checkpoint_on_an_exception_has_the_last_step
  - test_an_exception_that_the_run_survives_calls_no_hook
"`EarlyStopping`, timers, `LearningRateMonitor`, progress bars":
  - test_timed_checkpoints
  - test_max_time
  - test_early_stopping
  - test_logs_equal_those_of_ddp
  - test_logs_survive_each_replica_in_turn
  - test_the_bar_goes_on_under_a_new_leader
"`CSVLogger`, `TensorBoardLogger`":
  - test_logs_survive_a_leader_killed_in_a_hook
  - test_logs_survive_the_loss_of_all_replicas
  - test_resuming_into_the_same_version_doubles_no_row
  - test_files_go_to_the_first_leaders_version
"`WandbLogger`, `MLFlowLogger`":
  - test_wandb_keeps_one_run
  - test_mlflow_keeps_one_run
  - test_wandb_resumes_the_first_leaders_run
  - test_mlflow_resumes_the_first_leaders_run
"Other loggers":
  - test_any_other_logger_gets_each_row_at_least_once
"[Snapshots](snapshots.md)":
  - test_sigterm_to_a_replica_makes_it_leave_between_steps
  - test_leaving_below_min_replicas_snapshots_first
  - test_pre_emption_snapshots_once_exits_with_75_and_resumes
  - test_a_snapshot_is_written_in_the_background_and_holds_exactly_its_step
  - test_a_full_disk_costs_no_older_snapshot_and_ends_the_run_only_at_its_end
"Resuming from or under ddp, or on more or fewer devices":
  - test_a_checkpoint_from_ddp_resumes_exactly
  - test_a_snapshot_resumes_under_ddp
  - test_a_snapshot_resumes_on_another_number_of_devices
"`on_train_epoch_start` of past epochs":
  - test_replayed_hooks_repeat_nothing_as_rank_zero
"`on_train_start` on resuming":
  - test_on_train_start_can_change_the_learning_rate_of_a_resumed_run
"`LightningCLI`, [Hydra](hydra.md)":
  - test_strategies_can_be_selected_by_name_or_class
  - test_a_cli_program_trains_through_kills
  - test_a_cli_program_resumes_in_the_same_folder
  - test_each_job_of_a_sweep_trains_in_its_own_folder
"[`GuardedDDPStrategy`](rendezvous.md#guardedddpstrategy)":
  - test_every_launcher_gives_ddps_result
  - test_equal_seeds_send_no_weights_and_train_as_ddp_does
  - test_a_stalled_rank_ends_the_start_in_time
  - test_fast_rendezvous_shortens_the_records
  - test_a_mismatch_raises_before_the_first_step
"`import pytorch_lightning`":
  - test_the_old_trainer_gives_the_same_bits_through_kills
  - test_parts_of_the_other_package_are_refused_before_any_replica_starts
"pytorch-forecasting, PyG, neuralforecast":
  - test_pytorch_forecasting
  - test_pyg
  - test_neuralforecast
"`DDPStrategy`'s arguments":
  - test_ddps_tuning_makes_no_difference
"Sparse gradients, lazy layers":
  - test_it_is_refused_with_the_way_round
"`LBFGS`, `ZeroRedundancyOptimizer`, parameters outside the module":
  - test_it_is_refused_with_the_way_round
"`dataloader_iter`, a batch that is `None`":
  - test_it_is_refused_with_the_way_round
"`BatchSizeFinder`, `LearningRateFinder`":
  - test_it_is_refused_with_the_way_round
"Map-style data of unequal length, or the same first batch on every replica":
  - test_data_that_is_not_split_among_the_replicas_is_refused
  - test_a_stream_that_cannot_work_is_refused
"An iterator as an evaluation loader":
  - test_an_iterator_is_refused_before_the_first_update
"`broadcast_buffers=False`, `ddp_comm_hook`, `model_averaging_period`":
  - test_ddps_arguments_that_change_the_result_are_refused
