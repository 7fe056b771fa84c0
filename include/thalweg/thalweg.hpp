#pragma once

#include "thalweg/average.hpp"
#include "thalweg/engine.hpp"
#include "thalweg/info.hpp"
#include "thalweg/minimize.hpp"
#include "thalweg/optimizer.hpp"
#include "thalweg/plane.hpp"
#include "thalweg/power_profile.hpp"
#include "thalweg/schedule.hpp"
