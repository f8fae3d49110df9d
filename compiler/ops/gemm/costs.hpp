#pragma once

namespace jit {

// What the GPU takes, in microseconds unless a ratio. `kernjit calibrate` rewrites the numbers, which it fits
// to tools/kernjit/calibrate/timings.json. A step is 128 of K, and a row is one step of one operand's row:
// 128 bytes.
struct GemmCosts {
  double launch = 1.286e+00;          // From one kernel's end to the next one's first sums.
  double cluster_launch = 2.168e-01;  // When the clusters fill the GPU.
  double lone_block = 3.217e-01;      // No block can start beside one that fills its SM.
  double early_weights = 1.140e-01;   // Saved by loading constant weights before the wait.

  double tensor_per_column = 7.732e-04;  // One MMA tile, one step.
  double port_per_row = 4.770e-04;       // From shared memory into the tensor cores.
  double read_per_scale = 2.905e-03;     // From there into one register of a warpgroup.
  double block_scales = 2.138e-02;       // What else they take of shared memory, for each warpgroup.
  double step = 2.983e-02;               // Whatever the tile.
  double lone_step = 1.687e-02;          // More, for a single warpgroup that does not promote.
  double multicast_step = 1.334e-02;
  double promotion = 6.368e-02;         // A warpgroup's wait for one unit's sums, with their promotion.
  double scaled_promotion = 3.153e-02;  // More in each step, with block scales.
  double promotion_per_scale = 2.318e-03;
  double small_box = 1.078e-02;  // For TMA to load eight rows.

  // A warpgroup widens one MMA tile of weights for one step. A cost that no kept timing depends on stays as
  // it was estimated.
  double mxfp4_to_fp8 = 9.772e-02;
  double int4_to_fp8 = 8.444e-02;
  double mxfp4_to_16_bits = 1.250e-01;
  double nvfp4_to_16_bits = 1.248e-01;
  double int4_to_16_bits = 1.397e-01;
  double fp8_to_16_bits = 2.035e-01;
  // The rest of a step that keeps the threads busy.
  double promotion_per_column = 3.742e-04;  // Of a MMA tile.
  double hold_per_scale = 1.650e-03;        // To read one of the right operand's and keep it.
  double unit_latency = 5.567e-02;          // Until the sums of one unit can be promoted.
  double fill_per_row = 9.656e-04;          // From L2 into an SM's shared memory.
  double busy_per_column = 9.723e-04;       // The tensor cores' time beside that work.
  double thread_load = 1.443e+00;           // How long the SM is busy with the threads' work: a ratio.
  double crowding = 2.412e-01;  // What a block loses to one that needlessly shares its SM: a ratio.

  double load_latency = 9.547e-01;
  double shared_latency = 1.933e-01;  // More, for two blocks on an SM.
  double dram_per_byte = 3.408e-07;
  double reread = 4.760e-01;        // The share of the weights that many rows of tiles miss in L2.
  double partial_wave = 1.237e-01;  // Bandwidth that idle SMs leave unused: a ratio.
  double ragged_tail = 1.509e-01;   // The same for the last of several waves.

  double epilogue = 3.016e-01;
  double exposed_epilogue = 8.227e-01;  // The share of the last one during which memory is idle.
  double hidden_epilogue = 2.300e+00;   // What a second team hides of the others, over what remains.
  double store_per_byte = 1.708e-05;    // Of one block.
  double store_per_column = 1.190e-03;  // Of a MMA tile, through panels of 16 columns.
  double direct_store_per_column = 2.142e-02;
  double panel_latency = 1.577e-01;
  double store_round = 3.601e-01;
  double inbox_per_byte = 4.335e-05;
  double held_input_per_column = 6.508e-03;  // Of a MMA tile, for an input with an element for each result.
  double input_per_column = 1.708e-02;       // The same if its loads are not in flight together.
  double cast_per_column = 9.073e-03;        // To FP8, along rows.
  double cast_down_per_column = 5.823e-02;   // The same in a swapped tile.
  double split_runs = 1.757e-01;             // For a cluster that both shares runs and splits K.

  // At the power limit, time is energy.
  double energy_per_column = 1.138e-05;
  double energy_of_promotion = 1.480e-06;
  double energy_per_l2_row = 1.659e-06;
  double short_energy = 7.141e-01;  // The clock also falls in a short product: a ratio.
};

}  // namespace jit
