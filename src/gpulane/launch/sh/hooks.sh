# The hooks, with what they do unless a scheduler's hooks file defines them. They are listed in the
# order in which they run. docs/launcher.md says what each may read and set.

before_unit() { :; }
offered_gpus() { printf %s "${CUDA_VISIBLE_DEVICES-}"; }
recall_task() { :; }
after_inputs() { :; }
on_each_node() { "$@"; }
before_command() { :; }
on_warning() { :; }
is_spared() { false; }
after_command() { :; }
before_listing() { :; }
archive_room() { :; }
hand_in() { :; }
new_allocation() { false; }
after_task() { :; }
dismiss_units() { :; }
after_unit() { :; }
on_exit() { :; }
on_record() { :; }
