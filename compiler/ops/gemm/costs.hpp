#pragma once

namespace jit {

// What the GPU takes, in microseconds unless a ratio. `kernjit calibrate` rewrites the numbers, which it fits
// to tools/kernjit/calibrate/timings.json. A step is 128 of K, and a row is one step of one operand's row:
// 128 bytes.
struct GemmCosts {
  double launch = 8.683e-01;          // From one kernel's end to the next one's first sums.
  double cluster_launch = 2.710e-01;  // When the clusters fill the GPU.
  double lone_block = 3.515e-01;      // No block can start beside one that fills its SM.
  double early_weights = 1.717e-01;   // Saved by loading constant weights before the wait.

  double tensor_per_column = 9.040e-04;  // One MMA tile, one step.
  double port_per_row = 4.942e-04;       // From shared memory into the tensor cores.
  double read_per_scale = 3.032e-03;     // From there into one register of a warpgroup.
  double block_scales = 1.460e-02;       // What else they take of shared memory, for each warpgroup.
  double step = 1.250e-02;               // Whatever the tile.
  double lone_step = 9.711e-03;          // More, for a single warpgroup that does not promote.
  double multicast_step = 1.303e-02;
  double promotion = 5.903e-02;         // A warpgroup's wait for one unit's sums, with their promotion.
  double scaled_promotion = 1.277e-02;  // More in each step, with block scales.
  double promotion_per_scale = 2.527e-03;
  double small_box = 1.536e-02;  // For TMA to load eight rows.

  // A warpgroup widens one MMA tile of weights for one step. A cost that no kept timing depends on stays as
  // it was estimated.
  double mxfp4_to_fp8 = 9.430e-02;
  double int4_to_fp8 = 8.347e-02;
  double mxfp4_to_16_bits = 1.250e-01;
  double nvfp4_to_16_bits = 1.279e-01;
  double int4_to_16_bits = 1.318e-01;
  double fp8_to_16_bits = 1.908e-01;
  // The rest of a step that keeps the threads busy.
  double promotion_per_column = 3.594e-04;  // Of a MMA tile.
  double hold_per_scale = 1.384e-03;        // To read one of the right operand's and keep it.
  double unit_latency = 4.169e-02;          // Until the sums of one unit can be promoted.
  double fill_per_row = 9.913e-04;          // From L2 into an SM's shared memory.
  double busy_per_column = 9.719e-04;       // The tensor cores' time beside that work.
  double thread_load = 1.553e+00;           // How long the SM is busy with the threads' work: a ratio.
  double crowding = 2.331e-01;  // What a block loses to one that needlessly shares its SM: a ratio.

  double load_latency = 9.836e-01;
  double shared_latency = 2.498e-01;  // More, for two blocks on an SM.
  double dram_per_byte = 3.357e-07;
  double reread = 6.370e-01;        // The share of the weights that many rows of tiles miss in L2.
  double partial_wave = 1.792e-01;  // Bandwidth that idle SMs leave unused: a ratio.
  double ragged_tail = 1.461e-01;   // The same for the last of several waves.

  double epilogue = 5.976e-01;
  double exposed_epilogue = 1.117e+00;  // The share of the last one during which memory is idle.
  double hidden_epilogue = 6.683e-01;   // What a second team hides of the others, over what remains.
  double store_per_byte = 1.531e-05;    // Of one block.
  double store_per_column = 9.705e-04;  // Of a MMA tile, through panels of 16 columns.
  double direct_store_per_column = 2.070e-02;
  double panel_latency = 1.771e-01;
  double store_round = 1.734e-01;
  double inbox_per_byte = 3.645e-05;
  double held_input_per_column = 2.046e-03;  // Of a MMA tile, for an input with an element for each result.
  double input_per_column = 1.144e-02;       // The same if its loads are not in flight together.
  double cast_per_column = 6.736e-03;        // To FP8, along rows.
  double cast_down_per_column = 5.337e-02;   // The same in a swapped tile.

  // At the power limit, time is energy.
  double energy_per_column = 1.081e-05;
  double energy_of_promotion = 1.174e-06;
  double energy_per_l2_row = 2.982e-06;
  double short_energy = 6.876e-01;  // The clock also falls in a short product: a ratio.
};

}  // namespace jit
