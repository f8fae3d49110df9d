#pragma once

namespace jit {

// What the GPU takes, in microseconds unless a ratio. `kernjit calibrate` rewrites the numbers, which it fits
// to tools/kernjit/calibrate/timings.json. A step is 128 of K, and a row is one step of one operand's row:
// 128 bytes.
struct GemmCosts {
  double launch = 1.412e+00;          // From one kernel's end to the next one's first sums.
  double cluster_launch = 4.191e-01;  // When the clusters fill the GPU.
  double lone_block = 1.762e-01;      // No block can start beside one that fills its SM.
  double early_weights = 5.272e-01;   // Saved by loading constant weights before the wait.

  double tensor_per_column = 1.089e-03;  // One MMA tile, one step.
  double promotion = 5.641e-02;       // A MMA tile's wait to move a step's sums to float32, alone on the SM.
  double fill_per_row = 9.289e-04;    // From L2 into an SM's shared memory.
  double read_per_scale = 2.777e-03;  // From there into one register of a warpgroup.

  // A warpgroup widens one MMA tile of weights for one step. A cost that no kept timing depends on stays as
  // it was estimated.
  double mxfp4_to_fp8 = 9.828e-02;
  double int4_to_fp8 = 8.673e-02;
  double mxfp4_to_16_bits = 1.250e-01;
  double nvfp4_to_16_bits = 1.198e-01;
  double int4_to_16_bits = 1.384e-01;
  double fp8_to_16_bits = 2.022e-01;
  // The rest of a step that keeps the threads busy.
  double promotion_per_column = 3.873e-04;  // Of a MMA tile.
  double hold_per_scale = 1.816e-03;        // To read one of the right operand's and keep it.
  double unit_latency = 6.362e-02;          // Until the sums of one unit can be promoted.
  double thread_load = 1.432e+00;           // How long the SM is busy with the threads' work: a ratio.
  double crowding = 2.532e-01;  // What a block loses to one that needlessly shares its SM: a ratio.

  double load_latency = 8.731e-01;
  double multicast_latency = 1.614e-01;
  double l2_per_token_row = 5.813e-06;
  double l2_per_weight_row = 1.240e-05;
  double dram_per_byte = 3.543e-07;
  double reread = 8.631e-02;        // The share of the weights that a second row of tiles misses in L2.
  double partial_wave = 1.764e-01;  // Bandwidth that idle SMs leave unused: a ratio.
  double ragged_tail = 8.950e-02;   // The same for the last of several waves.

  double epilogue = 4.659e-01;
  double store_per_column = 9.552e-04;  // Of a MMA tile, through panels of 16 columns.
  double direct_store_per_column = 1.184e-02;
  double store_round = 2.570e-01;
  double inbox_per_byte = 5.001e-05;

  // At the power limit, time is energy.
  double energy_per_column = 6.770e-06;
  double energy_per_port_row = 2.863e-06;
  double energy_per_l2_row = 1.900e-06;
};

}  // namespace jit
