#pragma once

#include <cstddef>
#include <cstdint>

// The numbers on which a verdict or a blamed line can turn, each with its reason. None is a length of time,
// so a verdict does not depend on the machine's load. Limits on memory and on input stand with the code they
// bound.
namespace whynan::threshold {

// A loss scale has collapsed once it is below 1, after at least this fall. A healthy one moves by 2 or 4.
inline constexpr double kScaleCollapse = 256;
// A smaller factor of the loss is a weight of the model's. Scalers start at 2^15 or so.
inline constexpr double kLeastFirstLossScale = 128;
// A scaler that has halved its scale this many times in a row has long passed 1, so it is none.
inline constexpr int64_t kMaxScaleHalvings = 32;
// No scale cures an overflow in the forward pass, so this many steps of it in a row are a fault.
inline constexpr size_t kForwardOverflowSteps = 4;
// Skipping this many batches with no update between them is no longer training.
inline constexpr size_t kStalledBatches = 10;
// A trial that a search rejects fails a condition or two. One birth that fails this many has spoilt them all.
inline constexpr size_t kRecurringFailures = 10;
// With no updates to count, a program has gone on if it ran this many more ops. Logging a failure takes
// fewer.
inline constexpr uint64_t kOpsToGoOn = 100;
// How many ops may lie between a test for NaN and the exception that it raises: enough to build the message.
inline constexpr uint64_t kOpsFromTestToCrash = 16;

// A bound above this share of the type's limit stands in for a value that did not fit. A lower one is meant.
inline constexpr double kSaturatingBound = 0.5;
// A clamped overflow is wrong if it is off by this share. Rounding to a narrow type explains less.
inline constexpr double kWrongBound = 0.1;
// Padding and gaps in data can fill most of a tensor. Past this share, next to nothing of the data is left.
inline constexpr double kErasedShare = 0.9;
// A sum of squares overflows from values this many times below the root of the limit, if it has 256 terms.
inline constexpr double kMarginBelowRoot = 16;
// In a type whose limit is below this, such as float16, ordinary activations can overflow.
inline constexpr double kNarrowLimit = 1e6;

// The smallest number in common use as a stand-in for infinity: -1e4, which fits float16.
inline constexpr double kLeastMask = 1e4;
// No computed value of a sound run is so large, so it is a mask even if it is not round.
inline constexpr double kSureMask = 1e30;
// A round number moves by less than this share when it is stored in bfloat16.
inline constexpr double kMaskRounding = 1.0 / 256;
// Scores that are added to a mask move it by less than this share.
inline constexpr double kMaskDrift = 0.01;
// A mask is still one after it is divided by this, as by the root of a head's size.
inline constexpr double kMaxMaskShrinking = 100;
// From this share of a tensor on, -inf is a pattern and no stray.
inline constexpr int64_t kMaskedOneIn = 16;

// A replay costs as much as this many ops before it has run any. Each of its ops counts once more for this
// many elements in the call's inputs.
inline constexpr int64_t kOpsToStartReplay = 16;
inline constexpr int64_t kElementsPerOp = 1 << 16;
// The ops that one compiled program may replay for calls that look like earlier ones, and again for spot
// checks. That is a fraction of a second. Harm that takes an overflow of float32 gets fewer.
inline constexpr int64_t kReplayBudget = 5000;
inline constexpr int64_t kRareHarmBudget = 500;
// Whatever the budget, a call is replayed at each power of two from this one on, and at least once in this
// period. A replay is some hundred times slower than its call, so that costs a few percent.
inline constexpr uint64_t kFirstSampledCall = 64;
inline constexpr uint64_t kLongestReplayPeriod = 4096;
// The first call is often a warm-up on dummy data, so the second is spot checked too.
inline constexpr uint64_t kFirstSpotChecks = 2;
// An input that is this many times larger or smaller than ever before may overflow where no earlier one did.
inline constexpr double kGrowthToReplay = 2;
// From here on, a sum of squares may leave float32.
inline constexpr double kHugeInput = 1e15;
// Where a node could hide an overflow, values before it are checked to stay below this. It is far above the
// root of the sum of squares of a batch's activations, and far enough below the two limits that follow.
inline constexpr double kModerateSize = 0x1p32;
// float32 holds the sum of 2^32 squares of this.
inline constexpr double kSafeToSquare = 0x1p48;
// And the sum of 2^16 terms of this size.
inline constexpr double kSafeToSum = 0x1p111;
// How many terms a sum is taken to have, if no stored tensor shows it. The two limits above allow for one sum
// with as many times more.
inline constexpr double kAssumedTerms = 0x1p16;
// Counting signs and zeros is slower than finding the largest value, so only an input this small has it done.
inline constexpr int64_t kElementsToSummarise = 1 << 14;
// How much a call reads of PyTorch inputs whose size no op has shown. More would be frozen weights.
inline constexpr int64_t kElementsToScan = 1 << 20;
// A replay has met what the call met if no result is off by more than this share of its largest value. That
// allows for rounding to float16 after every op.
inline constexpr double kReplayTolerance = 0.05;
// A result that should be 0, such as a residual, is rounding noise of up to about this size.
inline constexpr double kReplayNoise = 1e-4;
// A compiler may have random numbers of its own, so a replay gets this many draws to meet the same fault.
inline constexpr int kMaxDraws = 4;
// A program that catches its errors may fail in every call, and for the same reason.
inline constexpr int kMaxReplayedFailures = 4;
// After so many ops of one loop, an iteration that goes wrong like an earlier one takes that one's origins.
inline constexpr int64_t kLoopOpsToReplay = 20'000;
// Other rounding or other random numbers may keep a replay in a loop that the real call left.
inline constexpr int64_t kMaxReplayedIterations = 1 << 18;

// Rounding has spoilt a result that is off by this share. Healthy bfloat16 models stay within 4%.
inline constexpr double kSpoiltResult = 0.1;
// Advice keeps modules wide until the error in the result is this small, which is that of a healthy model.
inline constexpr double kAdvisedError = 0.04;
// Gradients are noisier: up to 29% in healthy runs, and from 61% in faulty ones.
inline constexpr double kSpoiltGradient = 0.4;
// A gradient's error is measured against at least this share of the norm of them all. A bias before a norm
// has a true gradient of 0.
inline constexpr double kLeastGradientShare = 0.05;
// A value's error is measured against at least this share of the largest that its line has given, so that one
// which crosses 0 or converges is no finding.
inline constexpr double kLeastShareOfPeak = 0.1;
// A result below this share of the highest loss is taken for a residual of a model that has converged.
inline constexpr double kConvergedShare = 0.01;
// Rounding has spoilt the outcomes of a comparison, or of rounding to integers, if it has changed this share.
inline constexpr double kSpoiltOutcomes = 0.25;
// Values with less error than this change an outcome only if they lay on its edge. 16 bits give more.
inline constexpr double kNearTie = 3e-5;
// Fewer changed outcomes, or fewer ranked values, may be a near tie.
inline constexpr int64_t kLeastOutcomes = 8;
// A value that is this many times its true one is a measure of rounding itself, as a residual is. The first
// is for a true value in float64, and the second for one in float32.
inline constexpr double kAllRounding = 1e6;
inline constexpr double kAllRoundingInFloat32 = 1e3;
// Widening lines has cured a result if at most this share of its error is left. True cures leave under 10%,
// and chance ones over 35%.
inline constexpr double kErrorAfterCure = 0.25;
// One formula may take this many lines. Error from more is the ordinary noise of a model.
inline constexpr size_t kMaxLinesToWiden = 3;
// Several lines share the blame only if one op has multiplied their error by this, and the true result is
// more than the share after it of the one that the program got.
inline constexpr double kCancellingGain = 8;
inline constexpr double kLeastTrueShare = 0.05;
// One number that comes from terms of either sign is this many times smaller than they are by chance, about
// once in as many times. So a lower gain there does not show that a line is wrong.
inline constexpr double kChanceGain = 2000;
// Over at least so many ops, an error is chaos if it is this many times what their roundings add up to, even
// with the largest gain of any one op. No precision would cure that for long.
inline constexpr size_t kOpsForChaos = 64;
inline constexpr double kChaos = 8;
// A value is an accumulator once it has come through this many elementwise ops in a row.
inline constexpr int32_t kAccumulatorOps = 32;
// The shadow's work is counted in ops that are taped or run again, each once more for this many elements.
inline constexpr int64_t kElementsPerShadowOp = 1 << 11;
// The default level follows rounding until it has done this much work, which is under a second for small ops,
// and then for two more passes. Later samples get less.
inline constexpr int64_t kFirstShadowWork = 120'000;
inline constexpr int64_t kLaterShadowWork = 20'000;
// Between samples pass this many times their ops. A shadowed op takes up to four times as long again.
inline constexpr int64_t kOpsPerShadowedOp = 400;
// The default level's shadow may take this many bytes, or this share of the program's memory.
inline constexpr int64_t kShadowBytes = int64_t{64} << 20;
inline constexpr double kShadowShareOfMemory = 0.05;

// Adam moves a weight by at most 7 times its rate, and its relatives by a few times more.
inline constexpr double kStepsPerRate = 100;
// Such a step matters if it is this share of the size that the parameter began with.
inline constexpr double kLargeStepShare = 0.5;
// RAdam's first five steps are not divided by anything, and an optimizer may project the weights at first.
inline constexpr int64_t kUnboundedFirstSteps = 5;
// A rule on parameters needs this many steps, or backward passes. A shorter run is a trial.
inline constexpr int64_t kLeastTrainingSteps = 16;
// Rounding has taken a parameter's updates if this share of their norm is lost. With half lost, a model
// trains well.
inline constexpr double kLostUpdateShare = 0.85;
// While the other parameters learn, that matters only if the lost updates would have taken these shares off
// the present loss and off the first one.
inline constexpr double kLostGainOfLoss = 0.1;
inline constexpr double kLostGainOfFirstLoss = 0.02;
// An optimizer that carries its rounding errors along moves a weight before it owes this many spacings.
inline constexpr double kCarriedSpacings = 2;

// A loss has jumped if it is past all three: so many robust deviations, times the median, and times the
// highest of the latest losses.
inline constexpr double kJumpInDeviations = 10;
inline constexpr double kJumpOverMedian = 3;
inline constexpr double kJumpOverHighest = 2;
// A jump has done harm if the losses after it are this many times the earlier ones' 90th percentile, and have
// risen by this share of the first loss. Less is the jitter of a model that has converged.
inline constexpr double kHarmOverUsual = 1.1;
inline constexpr double kHarmOfFirstLoss = 0.03;
// One gradient of this many times the usual norm leaves Adam's steps several times smaller. The loss with it
// has to be that many times the first.
inline constexpr double kSwampingGradient = 100;
inline constexpr double kSwampingLoss = 10;
// A spike that the run has got over counts if that took this share of its steps, or this many.
inline constexpr double kCostlyShareOfRun = 0.25;
inline constexpr double kCostlySteps = 200;
// Of a convex loss, the slope along the weights' way explains all that they have added to it. Below this
// share, the task has become harder, and the earlier weights would do no better.
inline constexpr double kOwnShareOfRise = 0.3;
// Where the sample of weights is too small to tell, they must at least have moved by this share.
inline constexpr double kMovedShare = 0.02;
// A loss has diverged at this many times the first one. So it has at that many times its best, with this
// share of its progress lost, unless the rate has since been raised that much.
inline constexpr double kDivergedLoss = 2;
inline constexpr double kLostProgress = 0.5;
inline constexpr double kRaisedRate = 1.5;
// A few rows of a batch are to blame if each weighs this many times the median in the gradient, and at most
// this share of the gradient is left without them.
inline constexpr double kGuiltyRow = 20;
inline constexpr double kGradientWithoutRows = 0.25;
// An op has left its range if its values are this many times the largest of the steps before.
inline constexpr double kLeftRange = 4;
// With this share of a whole model's updates lost, its loss ends half as high again.
inline constexpr double kMostUpdates = 0.7;
// With no step at all, the program may still be gathering gradients for its first.
inline constexpr int64_t kPassesWithNoStep = 64;
// Momentum goes on applying a bad gradient for about this many steps.
inline constexpr int64_t kStepsToJudge = 16;
// A rise that is shorter may be a spike.
inline constexpr int64_t kStepsToStayUp = 6;
// A loss is as good as the best within these shares of that, and of the progress to it.
inline constexpr double kNearBest = 0.25;
inline constexpr double kNearProgress = 0.1;
// A loss that grows by a factor at each step ends this far above the median of its last steps.
inline constexpr double kExplosion = 10;

// For a job that was not watched:
// A weight has drifted at this many times its size in the first checkpoint, and is steady within that.
inline constexpr double kDriftedWeight = 2;
inline constexpr double kSteadyWeight = 1.25;
// What starts at zero grows with the square of the time during a warm-up, and an optimizer's state varies
// widely. So those count only by their growth since the checkpoint before.
inline constexpr double kDriftedFromZero = 4;
inline constexpr double kDriftedState = 100;
// A weight is ruined once it has grown this many times, and to that size.
inline constexpr double kRuinedGrowth = 1000;
inline constexpr double kRuinedSize = 1000;
// A loss scaler's trial steps have infinite gradients, so only this many at the end show harm.
inline constexpr int64_t kLastingGradients = 20;
// The level of a loss is taken over a third of the log, and at most this many points.
inline constexpr size_t kLevelPoints = 25;
// The level of fewer is noisy, so it has to rise as far as a jump does.
inline constexpr size_t kSteadyPoints = 5;

// Growth may slow down on the way, so an overflow bears a forecast out within this many times its steps.
inline constexpr double kForecastLateness = 4;
// A run that is still finite after this many times its steps has proved it wrong.
inline constexpr double kForecastWithdrawal = 2;

// A process that outlives the program is idle once it was asleep at this many looks in a row. One that only
// waits for a disk or for a child of its own wakes sooner.
inline constexpr int kQuietLooks = 10;

// Two runs end far apart if their results differ by this share. Rounding moves a sound run by a few percent.
inline constexpr double kFarApart = 0.25;
// Losses that differ by less than this share of the first loss have both converged, whatever their ratio.
inline constexpr double kConvergedLoss = 1e-3;

}  // namespace whynan::threshold
